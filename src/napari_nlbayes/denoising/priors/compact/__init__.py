"""The default kind of prior: a small perceptron, with compiled kernels for the CPU."""
