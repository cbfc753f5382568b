"""Routes for a tenant's cache, sessions, requests, usage and warmups, and their admin twins."""
