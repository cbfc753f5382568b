"""How the gateways on one database coordinate. docs/gateways.md has the promises."""
