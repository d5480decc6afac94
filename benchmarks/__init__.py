"""Benchmarks. `python -m benchmarks` runs them and updates docs/performance.md."""

import os

os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
