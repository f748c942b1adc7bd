"""Comparing results with their raw images: by turns, side by side, and in a figure."""
