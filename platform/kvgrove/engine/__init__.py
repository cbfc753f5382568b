"""The worker's step loop: plan, run, commit."""
