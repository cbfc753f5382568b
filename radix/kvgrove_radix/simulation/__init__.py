"""What-if: replays a trace of traffic through the real cache and its policies."""
