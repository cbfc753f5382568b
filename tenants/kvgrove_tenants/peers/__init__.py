"""How the gateways on one database coordinate, as docs/design/coordination.md describes."""
