"""Errors in turning a request into tokens."""


class PromptError(Exception):
    """The request cannot become a prompt. The message is for the client."""
