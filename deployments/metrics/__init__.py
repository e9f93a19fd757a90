"""Counts kept in each process, summed for the whole app and shown at /metrics."""
