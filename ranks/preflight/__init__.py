"""The memory plan, which sizes every pool before a weight is loaded.

Start with `planner.py`. Only `available.py` looks at the machine, so the same inputs give the same
plan on every rank.
"""
