"""Sessions as the unit of admission. See docs/design/scheduling.md."""
