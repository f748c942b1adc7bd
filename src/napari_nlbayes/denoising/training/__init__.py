"""Fitting a prior to noisy images: the loop, the data, and each kind's trainer."""
