"""A run written out: as Python, as a command, and as a paragraph for a paper."""
