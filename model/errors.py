"""The errors that end start-up with a message instead of a traceback."""


class ModelError(Exception):
    """This model cannot be served as asked. The message is for the operator."""


class ConfigError(ModelError):
    """A config.json asks for something that the layers would compute wrongly.

    The message continues a sentence that starts with the file's path: "has hc_mult 9, but ...".
    """
