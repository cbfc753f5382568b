"""A server with example tenants and live traffic, so that the console has something to show."""
