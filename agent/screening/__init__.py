"""Screening-programme management: follow-up, events, imports, review, worklist and exports."""
