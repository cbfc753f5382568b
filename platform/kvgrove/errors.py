"""Errors that both the gateway and the worker raise."""


class StartError(Exception):
    """The server cannot start. The message is for the operator and is shown without a traceback."""
