"""Writes findings as DICOM objects."""
