"""A tenant's sessions."""

from kvgrove.api.feature import Feature

FEATURE = Feature()
