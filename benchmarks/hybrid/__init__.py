"""Prompt tokens computed with models that have state, and beside vLLM."""
