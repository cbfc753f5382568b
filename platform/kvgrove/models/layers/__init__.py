"""The layers that families are made of. Each emits itself to a `Graph`, and imports no torch."""
