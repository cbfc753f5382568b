"""Warmup scripts: prompts that are computed, and perhaps pinned, before anybody asks."""
