"""Evaluates models, and writes the report and the model card."""
