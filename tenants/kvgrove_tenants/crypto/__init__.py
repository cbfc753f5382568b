"""API keys, the master key, and the encryption of stored data."""
