"""Predicts how fast a layout of ranks decodes, for `lockstep plan` and `lockstep bench`."""
