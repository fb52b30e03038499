"""The monitor: a small process beside each rank that detects faults and stops the whole server.

A monitor imports no torch and takes no part in the step, so it still works when its rank is frozen
or dead. Rank 0's monitor hears from all the others, and gives every process the same cause.
"""
