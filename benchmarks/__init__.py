"""Measurements, each beside a peer in the same run. docs/performance.md has the results."""
