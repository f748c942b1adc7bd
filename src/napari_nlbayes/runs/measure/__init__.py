"""The task of measuring regions in files."""
