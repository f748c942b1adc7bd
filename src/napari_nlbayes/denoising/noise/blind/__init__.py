"""Measuring the noise from the pixels alone, in small blocks."""
