"""Records what a rank is doing, for the monitor, the metrics and flight records."""
