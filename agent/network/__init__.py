"""Clients and listeners for DIMSE, DICOMweb and HL7, behind `Archive` and `Destination`."""
