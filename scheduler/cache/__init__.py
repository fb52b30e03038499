"""Keeps track of KV cache blocks: who holds them, and which can be reused."""
