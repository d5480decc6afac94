"""The cases of `../shared/cases` on real scans. Too slow for CI: run it by its path."""

import importlib
import random
import subprocess
import sys

import pytest

from agent.pipeline.offline import analyze
from tests.support.dicom.files import load_datasets

NONCONFORMANT_INPUTS = """clean target_volumes two_ranges_share_a_slice one_slice_twice outline_on_second_scan
    monoenergetic_beside_original fractional_seg_of_ones seg_thinner_than_its_spacing
    contours_on_alternate_slices wider_spacing_below_the_lungs decimal_commas long_cyrillic_name"""


def run_case_script(data, script, scan, *arguments):
    command = [sys.executable, "-B", data.parent / "cases" / script, data / "series" / scan]
    return subprocess.run([*command, *arguments], capture_output=True, text=True, check=False)


@pytest.mark.parametrize("case", NONCONFORMANT_INPUTS.split())
@pytest.mark.parametrize("scan", ["LIDC-IDRI-0010", "LIDC-IDRI-0012"])
def test_journey_nonconformant_input_through_analyze_and_node(data, node, tmp_path, scan, case):
    assert run_case_script(data, "odd_inputs.py", scan, case, tmp_path / "in").returncode == 0
    datasets = load_datasets(tmp_path / "in")
    random.Random(case).shuffle(datasets)
    # Both scans were made with contrast.
    node.start(rules=[{"field": "sender", "matches": ".", "purpose": "screening"}])
    for findings in (analyze([tmp_path / "in"], tmp_path / "out"), node.analyze(datasets)):
        (nodule,) = findings.nodules
        assert (nodule.type, findings.lung_rads) == ("solid", "4A")
        # The second scan is the first moved up by 15 mm, which can push the apices out of it.
        allowed_gaps = {"apex"} if case == "outline_on_second_scan" else set()
        assert {gap.part for gap in findings.missing_lung if gap.could_hide_nodule} <= allowed_gaps
        # A bore of 7 mm leaves a ball of 12 mm with 485 of its 905 mm3.
        drawn_mm3 = 485 if case == "seg_thinner_than_its_spacing" else 905
        assert nodule.measurement.volume_mm3 == pytest.approx(drawn_mm3, rel=0.2)
        assert not findings.incomplete
    image = next(dataset for dataset in datasets if dataset.Modality == "CT")
    for result in (*load_datasets(tmp_path / "out"), *node.get_results(datasets)):
        assert result.PatientName == image.PatientName


@pytest.mark.parametrize("scan", ["LIDC-IDRI-0001", "LIDC-IDRI-0010", "LIDC-IDRI-0012"])
def test_tracking_passes_change_cases(data, tmp_path, scan):
    assert run_case_script(data, "courses.py", scan, tmp_path).stdout.strip() == "all right"


@pytest.mark.parametrize("scan", ["LIDC-IDRI-0001", "LIDC-IDRI-0010", "LIDC-IDRI-0012"])
def test_probability_of_9_mm_nodule_is_ordered_by_history(data, tmp_path, monkeypatch, scan):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.syspath_prepend(data.parent / "cases")
    editing = importlib.import_module("editing")
    original, probabilities = editing.Scan(data / "series" / scan), []
    (position,) = original.clear_places(1, 0)
    for prior_mm in (9, 0, 6):
        for day, mm in (("20240110", prior_mm), ("20250110", 9)):
            edited = original.copy()
            if mm:
                edited.draw(position, mm, editing.SOLID)
            editing.write(edited.datasets(day), tmp_path / str(prior_mm) / day)
        findings = analyze(
            [tmp_path / str(prior_mm)], tmp_path / "out", [tuple(position)], outputs=()
        )
        probabilities.append(findings.exam_probability)
    print(scan, probabilities)
    unchanged, new, grown = probabilities
    assert 2 * unchanged < new < grown
