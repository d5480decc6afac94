"""Process-level utilities: the clock, atomic files, heartbeats, logging and size limits."""
