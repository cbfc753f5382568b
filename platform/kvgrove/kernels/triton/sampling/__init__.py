"""Sampling on the device, with no sort of the vocabulary. `launch.py` gives the order."""
