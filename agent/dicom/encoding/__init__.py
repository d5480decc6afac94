"""Parsing and decompression of DICOM files, within size limits."""
