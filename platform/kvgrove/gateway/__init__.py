"""A request's way from its caller to the workers and back, with no HTTP in it."""
