"""Operating a node: status, diagnostics, administration, retention, erasure and backup."""
