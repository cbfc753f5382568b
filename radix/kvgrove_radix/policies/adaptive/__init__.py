"""Eviction by the reuse that each page is expected to bring, learnt from the traffic."""
