"""The error that ends start-up with a message instead of a traceback."""


class ModelError(Exception):
    """This model cannot be served as asked. The message is for the operator."""
