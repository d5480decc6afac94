"""`perinode demo`: synthetic patients, an embedded archive, and a run of the pipeline on them."""
