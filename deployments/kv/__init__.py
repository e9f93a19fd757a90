"""The KV cache beyond one engine: the store, and how pages travel between it and the engines."""
