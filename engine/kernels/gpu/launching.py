"""The options that every Triton kernel is launched with."""

# Triton's default differs between its releases, and results should not.
FUSED_ARITHMETIC = {"enable_fp_fusion": True}
