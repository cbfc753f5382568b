"""Measures workloads as shares of what this machine's memory and arithmetic allow."""
