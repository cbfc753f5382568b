"""What-if."""

from kvgrove.api.feature import Feature

FEATURE = Feature()
