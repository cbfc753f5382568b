"""Whether a request may run now: quotas, the queue, and the gateway's own capacity."""
