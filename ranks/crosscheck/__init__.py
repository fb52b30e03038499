"""Compares the ranks' verdicts in every step, and fails a sequence when they differ."""
