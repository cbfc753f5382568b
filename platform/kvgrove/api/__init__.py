"""HTTP routes: one module a dialect, plus admin and probes."""
