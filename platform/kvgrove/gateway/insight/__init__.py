"""What is learnt from traffic: request records, miss reasons, traces and metrics."""
