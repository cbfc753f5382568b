"""The gateway as a process: its listener, signals and start, and the wiring of its parts."""
