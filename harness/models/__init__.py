"""Tiny and real models, and their reference libraries' answers."""
