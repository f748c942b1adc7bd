"""Counting the objects in files of fibre-bundle videos."""
