"""Starts the processes: torchrun, each rank, and the front end."""
