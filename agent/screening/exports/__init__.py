"""Documents and tables that leave the node: history PDF, letters, FHIR, registry and audit tables."""
