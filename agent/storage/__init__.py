"""Files in the data directory: their paths, retained artifacts and erasure tombstones."""
