"""What the tests and the measurements in `perf/` share. It is not installed with Rayloom."""
