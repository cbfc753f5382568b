"""Responses that a tenant has stored: encrypted, capped and expiring."""
