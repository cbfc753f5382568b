"""How the gateways on one database hear of each other. docs/gateways.md has the promises."""
