"""Rayloom's own measurements of speed and memory. docs/performance.md has the results."""
