"""Harmony, in which gpt-oss writes its reasoning, its answer and its calls as messages."""
