"""Changes a running rank's weights: updates from a folder or a trainer, and sleep."""
