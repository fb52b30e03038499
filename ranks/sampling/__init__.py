"""Sampling on rank 0's host: penalties, grammars, random draws and log-probabilities."""
