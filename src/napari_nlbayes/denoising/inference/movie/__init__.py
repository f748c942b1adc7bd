"""The prior that each frame of a movie takes from the same place in all its other frames."""
