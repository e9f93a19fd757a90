"""Tensor parallelism: one model on several devices, each of which holds a part of it."""
