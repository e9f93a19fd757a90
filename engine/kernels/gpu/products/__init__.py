"""Products by quantized weights and by experts. A plain float matrix needs only cuBLAS."""
