"""From a model name to a loaded model: download, config, checkpoint, and the dry run."""
