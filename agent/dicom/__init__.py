"""DICOM files to volumes and seeds, and findings to DICOM objects. No network code."""
