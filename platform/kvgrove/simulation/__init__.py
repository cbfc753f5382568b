"""What-if: replays a trace of traffic through the real scheduler, cache, tiers and router."""
