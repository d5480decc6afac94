"""`analyze` on single real series. The detector is off, since only annotated nodules count."""

import math

import numpy as np
import pytest

from agent.pipeline.offline import analyze
from tests.support.dicom.real_scans import cache_decoded_frames, read_consensus_nodules


@cache_decoded_frames()
def test_analyze_volumes_match_readers(data, tmp_path):
    errors = []
    for name in ("0001", "0012", "0132-a", "0132-b", "0010"):
        reader_volumes = read_consensus_nodules(data, name)
        series_directory = data / "series" / f"LIDC-IDRI-{name}"
        nodules = analyze(
            [series_directory], tmp_path / name, reader_volumes, finder=False, outputs=("seg",)
        ).nodules
        assert len(nodules) == len(reader_volumes)
        for position, volume_mm3 in reader_volumes.items():
            nearest = nodules[
                np.argmin([math.dist(nodule.position_mm, position) for nodule in nodules])
            ]
            errors.append(abs(nearest.measurement.volume_mm3 / volume_mm3 - 1))
    print(f"{len(errors)} nodules, median volume error {np.median(errors):.1%}")
    assert np.median(errors) <= 0.15


@cache_decoded_frames()
def test_analyze_merges_annotations_of_several_readers(cli, data, tmp_path):
    paths = data / "series" / "LIDC-IDRI-0001", data / "marks" / "LIDC-IDRI-0001"
    findings = cli.analyze(tmp_path, *paths, "--no-finder")
    assert findings["unanalysed"] == []
    assert [nodule["position_mm"] for nodule in findings["nodules"]] == [
        pytest.approx((56.2, 86.4, -115), abs=3)
    ]
