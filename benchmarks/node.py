"""The stages of an analysis, on 300 slices of 512 by 512."""

import statistics

from benchmarks.timing import (
    CURRENT_CHEST,
    LESIONS,
    PRIOR_CHEST,
    format_duration,
    make_full_scan,
    time_call,
    time_command,
)
from cadcore.analysis.scan import Scan
from cadcore.anatomy.chest_anatomy import segment_chest
from cadcore.models import load_models
from cadcore.seeds import PointSeed

NODULE_POSITIONS = [CURRENT_CHEST.to_scan_position(lesion.position) for lesion in LESIONS]


def benchmark_stages(directory):
    """Yield the duration and the limit of each analysis stage."""
    models, scans = load_models(), [make_full_scan(CURRENT_CHEST), make_full_scan(PRIOR_CHEST)]
    anatomy = segment_chest(scans[0])

    def make_current_scan():
        return Scan("current", None, "current", anatomy, [scans[0]], models)

    nodules = [
        make_current_scan().measure_seed(PointSeed(position=position))
        for position in NODULE_POSITIONS
    ]

    def compare_with_prior():
        current, prior = (
            make_current_scan(),
            Scan(
                "prior",
                None,
                "prior",
                segment_chest(scans[1], with_fissures=False),
                [scans[1]],
                models,
            ),
        )
        assert all(
            current.match_in_prior(prior, nodule).presence == "present" for nodule in nodules
        )

    segmentation_seconds = statistics.mean(
        time_call(lambda seed=position: models.point_segmenter.segment_near(scans[0], seed))
        for position in NODULE_POSITIONS
    )
    yield "Segment and classify a nodule, one core", format_duration(segmentation_seconds), "0.2 s"
    yield (
        "Lungs, airways and lobes",
        format_duration(time_call(lambda: segment_chest(scans[0]))),
        "3 s",
    )
    yield (
        "Compare three nodules with a prior, from its voxels",
        format_duration(time_call(compare_with_prior)),
        "3 s",
    )
    yield (
        "Detect nodules",
        format_duration(time_call(lambda: make_current_scan().detect_candidates(), 3)),
        "8 s",
    )
    yield (
        "`perinode --help`",
        format_duration(statistics.median(time_command("--help") for _ in range(9))),
        "0.3 s",
    )
    yield "`perinode demo`", format_duration(time_command("demo", "--out", directory)), ""
