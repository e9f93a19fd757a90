"""The host's account of the KV cache: which block holds what, and who uses it."""
