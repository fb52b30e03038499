"""`lockstep bench`: measures a server's speed and memory. `run.py` lists the suites."""
