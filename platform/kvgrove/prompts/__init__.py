"""Chat templates and tokenising."""
