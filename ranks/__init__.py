"""Runs a rank: start-up, the step that all ranks share, and the loop around it."""
