"""The command line, the HTTP front end and the benchmark."""

__version__ = "0.1.0"
