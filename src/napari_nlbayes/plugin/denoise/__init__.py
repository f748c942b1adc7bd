"""The Denoise, Train prior and Batch widgets, with their panels and jobs."""
