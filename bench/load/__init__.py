"""Sending requests on time, and noting when their answers arrive."""
