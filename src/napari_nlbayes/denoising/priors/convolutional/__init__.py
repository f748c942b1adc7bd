"""The convolutional kind of prior, which the bundled one is."""
