"""Checks a request, and turns it into the token ids and options that a worker takes."""
