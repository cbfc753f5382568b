"""Errors that end a benchmark."""


class BenchError(Exception):
    """No trustworthy figure can be had. The message is shown without a traceback."""
