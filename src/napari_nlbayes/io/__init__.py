"""Image files and tables. `read` and `write` are the ways in."""
