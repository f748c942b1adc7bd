"""Fibre-bundle endomicroscopy: from raw frames to restored cores and their outliers."""
