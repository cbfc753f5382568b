"""Anthropic's Messages."""

from kvgrove.api.feature import Feature

FEATURE = Feature()
