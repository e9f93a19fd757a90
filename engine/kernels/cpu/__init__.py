"""Vector kernels for the CPU. docs/kernels.md explains how they are written and run."""
