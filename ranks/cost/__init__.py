"""Predicts how fast a layout of ranks decodes, for the plan's choices and `lockstep plan`."""
