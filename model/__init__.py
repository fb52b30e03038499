"""Computes: families, layers, kernels, checkpoints and drafters."""
