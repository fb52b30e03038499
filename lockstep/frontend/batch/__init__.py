"""Batch jobs: `lockstep generate --input`."""
