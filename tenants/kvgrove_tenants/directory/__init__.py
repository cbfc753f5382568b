"""Tenants, plans and keys."""
