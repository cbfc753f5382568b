"""The cache below the KV pool: host memory and disk. Integers and bytes; no tensors."""
