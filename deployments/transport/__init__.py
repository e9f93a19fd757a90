"""Batched calls between the ingress, the engines and the pool."""
