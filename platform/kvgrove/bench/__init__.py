"""Workloads and a load client for any OpenAI-compatible server."""
