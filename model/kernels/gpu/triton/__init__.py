"""The Triton kernels themselves. The modules one level up launch them.

A parameter whose name ends in `_PADDED` is a size rounded up to a power of two. `INTERPRETED` is
set under Triton's interpreter: see `gemm.dot`.
"""
