"""The tuned CPU back end: Python wrappers here, and the arithmetic in C++ under `csrc/`."""
