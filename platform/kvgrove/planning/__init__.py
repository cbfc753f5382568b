"""Estimates of memory and speed from a model's config and a GPU's data sheet. No torch."""
