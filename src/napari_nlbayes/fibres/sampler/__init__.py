"""The default and the published model of a frame, their Markov chains and diagnostics."""
