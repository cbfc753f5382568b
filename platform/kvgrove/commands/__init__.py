"""The operator's commands: `kvgrove db`, `kvgrove tenant` and `kvgrove key`."""
