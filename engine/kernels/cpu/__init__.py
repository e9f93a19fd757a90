"""Batched PyTorch and NumPy operations for the CPU."""
