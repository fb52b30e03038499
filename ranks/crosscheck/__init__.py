"""Compares the ranks' verdicts and evidence in every step, and blames the rank at fault."""
