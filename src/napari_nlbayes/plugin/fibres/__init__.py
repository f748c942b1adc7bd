"""The Fibre outliers widget, with its panels and jobs."""
