"""Sampling on every rank's device, under masks that rank 0 makes from grammars and limits."""
