"""Run all benchmarks, or those named, and replace their tables in docs/performance.md."""

import sys

from benchmarks import node, pressure, protocols, receiving, screening, side_by_side, sizes, viewer
from benchmarks.timing import run_in_temp_directory, write_table

TABLES = {
    "peers": (
        ("Work", "Perinode", "Peer", "Times as fast"),
        [
            side_by_side.benchmark_features,
            receiving.benchmark_receiving,
            side_by_side.benchmark_loading,
            side_by_side.benchmark_analysis,
        ],
    ),
    "node": (("Work", "Measured", "Limit"), [node.benchmark_stages]),
    "protocols": (
        ("Work", "Measured", "Beside it"),
        [protocols.benchmark_round_trips, protocols.benchmark_inbound_protocols],
    ),
    "pressure": (
        ("Work", "Measured", "Limit"),
        [pressure.benchmark_import_lock, pressure.benchmark_resource_limits],
    ),
    "viewer": (("Work", "Measured", "Target"), [viewer.benchmark_viewer]),
    "scans": (
        ("Work", "Usual", "Large"),
        [sizes.benchmark_slice_counts, sizes.benchmark_seeds_and_priors],
    ),
    "cohorts": (("Work", "Usual", "Large"), [sizes.benchmark_training, sizes.benchmark_cohorts]),
    "reported": (("Work", "Usual", "Large"), [sizes.benchmark_tabular_risk]),
    "programme": (("Work", "5,000 patients", "50,000 patients"), [screening.benchmark_screening]),
}

if __name__ == "__main__":
    for name in sys.argv[1:] or TABLES:
        header, benchmarks = TABLES[name]
        write_table(
            name,
            header,
            (row for benchmark in benchmarks for row in run_in_temp_directory(benchmark)),
        )
