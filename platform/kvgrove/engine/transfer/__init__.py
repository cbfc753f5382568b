"""Moves KV from a prefill replica to a decode replica. Integers and bytes; no tensors."""
