"""Worker processes and the gateway's connection to them."""
