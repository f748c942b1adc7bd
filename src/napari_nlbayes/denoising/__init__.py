"""Patch-based Bayesian denoising with a prior learnt from noisy data."""
