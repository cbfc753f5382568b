"""Chat templates: running one, learning what it can print, and fitting a chat to it."""
