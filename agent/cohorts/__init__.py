"""Scoring, training and evaluating on a cohort table."""
