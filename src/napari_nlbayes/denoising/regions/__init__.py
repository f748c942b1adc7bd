"""Measuring regions of raw and denoised images, with standard errors."""
