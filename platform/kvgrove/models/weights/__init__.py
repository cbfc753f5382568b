"""Weights: what layers declare of them, and how a checkpoint's are read and loaded."""
