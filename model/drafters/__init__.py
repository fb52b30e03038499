"""Guesses at the next tokens, for the step to verify."""
