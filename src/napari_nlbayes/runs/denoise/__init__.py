"""The task of denoising files."""
