"""The Python API, which runs in the user's own process.

That process may have a `model` or a `scheduler` of its own. So nothing here imports Lockstep's
other top-level packages, and the server runs in processes apart.
"""
