"""Drafters for speculative decoding: they propose tokens for the next step to verify."""
