"""`lockstep bench`: speed and memory, measured from outside."""
