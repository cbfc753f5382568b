"""`make bench`: starts the servers, measures every target, and writes the performance page."""
