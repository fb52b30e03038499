"""Moves bytes between ranks in one checked order."""
