"""Lockstep's public face: the command line, launcher, monitors, HTTP front end and benchmark."""

__version__ = "0.1.0"
