"""Random runs of a site under faults. `docs/testing.md` describes them."""

import os
import secrets
import time

import pytest

from tests.support.simulation.machine import Search

LONG_RUN_HOURS = float(os.environ.get("PERINODE_SIMULATION_HOURS", "2"))
# Hypothesis keeps a record of every run in one search.
RUN_COUNT_PER_SEED = 100


def assert_no_violation(search):
    if search.failures:
        pytest.fail(search.format_failure(), pytrace=False)
    assert search.totals["steps"] > 0


def test_seeded_runs_keep_the_invariants():
    assert_no_violation(Search().run(seed=0, run_count=16))


def test_seeded_runs_keep_the_invariants_on_postgresql(postgres):
    assert_no_violation(Search(postgres.create_database).run(seed=1, run_count=2))


@pytest.mark.long
@pytest.mark.parametrize(
    "backend",
    ["SQLite", pytest.param("PostgreSQL", marks=pytest.mark.xdist_group("postgres-dask"))],
)
def test_random_runs_keep_the_invariants_for_hours(backend, request, capsys):
    server = request.getfixturevalue("postgres") if backend == "PostgreSQL" else None
    search = Search(server and server.create_database)
    deadline = time.monotonic() + 3600 * LONG_RUN_HOURS
    while not search.failures and (remaining_seconds := deadline - time.monotonic()) > 0:
        search.run(secrets.randbits(32), RUN_COUNT_PER_SEED, remaining_seconds)
    with capsys.disabled():
        print(f"\n{backend}, without a violation: {dict(search.totals)}")
    assert_no_violation(search)
