"""The Measure widget, with its table and plot."""
