"""Warmup scripts."""

from kvgrove.api.feature import Feature

FEATURE = Feature()
