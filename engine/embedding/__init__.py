"""The engine of a model that gives a vector for each input. It keeps no KV cache."""
