"""One decoder for every supported family, and checkpoint loading."""
