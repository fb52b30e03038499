"""Decides what each step runs. Touches no tensor."""
