"""Rank 0's serving loop, and its connection to the front end."""
