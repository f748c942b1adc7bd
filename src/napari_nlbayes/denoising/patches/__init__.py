"""A plane cut into tiles, and each patch's context in it and in adjacent planes."""
