"""Compares a prompt with a tenant's earlier ones, by keyed hashes alone."""
