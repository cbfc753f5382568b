"""A model's folder: its download, its identity, and the files beside the weights."""
