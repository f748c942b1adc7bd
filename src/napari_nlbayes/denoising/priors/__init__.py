"""The trained model of clean patches: its file, and each kind of it with its solver."""
