"""The trace of recent traffic, and the process that replays it."""
