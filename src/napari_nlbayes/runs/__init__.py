"""Runs from files to files: one driver, its three tasks, their summaries and "Copy as"."""
