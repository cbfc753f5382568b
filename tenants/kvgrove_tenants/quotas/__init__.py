"""Holding tenants, keys and end users to their limits. Everything here runs on one thread."""
