"""Turns kernels that are written in Python into machine code, through LLVM."""
