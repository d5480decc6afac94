"""Fixtures for the data directory of release 0.2.0."""

import shutil

import pytest

from tests.support.screening.released_data import unpack_release_0_2_0


@pytest.fixture
def recorded(node):
    """Unpack the data directory, unmigrated. Gives the responses that 0.2.0 gave."""
    return unpack_release_0_2_0(node)


@pytest.fixture(scope="session")
def migration_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("migrated") / "data"


@pytest.fixture
def migrated(node, recorded, migration_cache):
    """Configure `node` on a copy of the data directory, which is migrated once in a process."""
    if not migration_cache.exists():
        node.configure().context.database.engine.dispose()
        shutil.copytree(node.directory / "data", migration_cache)
    shutil.rmtree(node.directory / "data")
    shutil.copytree(migration_cache, node.directory / "data")
    node.configure()
