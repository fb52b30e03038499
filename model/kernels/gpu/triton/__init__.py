"""The Triton kernels themselves. The modules one level up launch them."""
