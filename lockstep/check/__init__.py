"""`lockstep check`: whether a host computes rightly, and how fast."""
