"""Calibrating a detector: from dark frames and a still movie, or from its maps."""
