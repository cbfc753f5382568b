"""What every route shares: bodies, streams, headers and errors."""
