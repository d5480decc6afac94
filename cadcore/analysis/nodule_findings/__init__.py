"""Builds one nodule's findings from its observations and the readers' input."""
