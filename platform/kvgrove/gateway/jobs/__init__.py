"""Work that the gateway submits by itself."""
