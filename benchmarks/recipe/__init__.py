"""The data on which the bundled prior is trained."""
