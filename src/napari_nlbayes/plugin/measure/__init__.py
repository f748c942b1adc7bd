"""Measuring regions of a result."""
