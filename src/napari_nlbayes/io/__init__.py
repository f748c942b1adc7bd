"""Image files, one module a format. `reading` and `writing` are the ways in."""
