"""Speculative decoding: a step checks guesses at the next tokens, and keeps the right ones."""
