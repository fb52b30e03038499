"""Runs a rank: start-up, the step that all ranks share, and rank 0's engine and serving loop."""
