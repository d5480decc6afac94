"""Loads the test suite's plugins. `docs/testing.md` describes the layout and the fixtures."""

import os
import tempfile

# Work is spread by process, so BLAS threads would only compete for the same cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# Otherwise training would create its key in the home directory.
os.environ.setdefault(
    "PERINODE_TRAINING_KEY_FILE", f"{tempfile.gettempdir()}/perinode-tests-{os.getuid()}.key"
)

pytest_plugins = [
    # First, because a process can enter a user namespace only while it has one thread.
    "tests.support.plugins.network_isolation",
    "pytester",
    "tests.support.plugins.no_skips",
    "tests.support.plugins.scheduling",
    "tests.support.plugins.session",
    "tests.support.plugins.nodes",
    "tests.support.plugins.services",
]
