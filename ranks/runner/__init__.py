"""Runs the model for one step: input tensors, the forward pass, CUDA graphs."""
