"""OpenAI's Responses."""

from kvgrove.api.feature import Feature

FEATURE = Feature()
