"""`rayloom bench`: load for any OpenAI-compatible server. It speaks HTTP only."""
