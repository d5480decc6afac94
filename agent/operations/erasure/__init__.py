"""Erases a patient or a study from the database and from every file in the data directory."""

from agent.operations.erasure.job import erase_patient, erase_study

__all__ = ["erase_patient", "erase_study"]
