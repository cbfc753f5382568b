"""One kernel interface and its three back ends."""
