"""The routes that only an operator calls."""
