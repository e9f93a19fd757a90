"""Decides what each step computes, with NumPy and no tensors."""
