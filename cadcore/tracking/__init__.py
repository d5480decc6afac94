"""Tracking across scans: registration, matching and growth."""
