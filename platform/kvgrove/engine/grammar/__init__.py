"""Structured output: token masks from grammars, computed in a child process."""
