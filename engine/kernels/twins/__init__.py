"""A twin of each kernel, in plain PyTorch. They are slow, run on any device, and need no compiler.

A twin says what its kernel must compute, and takes its place on a GPU where the kernel fails.
"""
