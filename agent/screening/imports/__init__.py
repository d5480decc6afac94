"""Imports of tables: rows are parsed into events, queued, and recorded in short transactions."""
