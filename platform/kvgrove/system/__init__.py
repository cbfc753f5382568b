"""Processes, threads, memory, logs and files. Nothing here knows of models or tenants."""
