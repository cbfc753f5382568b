"""Errors that end the gateway or a worker."""


class StartError(Exception):
    """The server cannot start. The message is for the operator and is shown without a traceback."""


class RankLost(Exception):
    """A collective failed, most often because another rank has died."""
