"""Denoising one plane: its tiles, the non-local pass and the error bars."""
