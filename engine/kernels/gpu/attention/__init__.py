"""The kernels that write, read and copy the KV cache."""
