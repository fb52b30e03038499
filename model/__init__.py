"""All that computes: model families, layers, kernels, checkpoint loading and drafters."""
