"""The operator's control of the workers' caches: rules, tiers, purges and reports."""
