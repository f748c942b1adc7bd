"""The Batch widget, for both jobs."""
