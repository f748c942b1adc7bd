"""Denoising a whole stack: the plan, and the executor that every route goes through."""
