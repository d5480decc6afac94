"""Derived state: study states, review items and each patient's follow-up status.

`agent.context` installs `change_tracking` as the database's transaction hooks, so every write
updates the patients that it changed before it commits. This package is below the pipeline.
"""
