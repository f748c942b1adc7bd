"""The detector's noise: its model, and the blind fit of it."""
