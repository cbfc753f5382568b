"""Holding tenants, keys and end users to their limits, on any number of gateways.

A scope is a tenant, a key or an end user. The database divides each scope's limits among the
gateways as leases (`lease.py`, `lease_store.py`). A gateway keeps a `Meter` for each scope in use
and admits from memory whatever its lease covers (`limiter.py`). Leases are renewed in the
transaction that stores usage. Everything here runs on the event loop.
"""
