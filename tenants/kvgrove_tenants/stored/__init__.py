"""What tenants store: responses and warmup scripts."""
