"""Weight formats, and how each is read from a checkpoint."""
