"""Structured output: builds grammars from requests, and validates them."""
