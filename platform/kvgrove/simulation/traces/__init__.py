"""Traces and their files. The gateway imports these, so they import nothing of the engine."""
