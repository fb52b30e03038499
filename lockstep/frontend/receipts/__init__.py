"""Receipts: what it takes to compute an answer again, and the check that does so."""
