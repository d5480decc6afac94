"""A radiologist edits a nodule's segmentation."""

import json

import pytest

from agent.reporting.text.report import format_report
from tests.integration.review.helpers import Radiologist, get_latest_report
from tests.support.dicom.structured_reports import get_sr_values
from tests.support.scenarios import analyze_annotated_study
from tests.support.screening.study_histories import LARGE_LESION, SR_AND_SEG

VOXEL_VOLUME_MM3 = 2.5


class MaskEditor(Radiologist):
    def __init__(self, node, images):
        super().__init__(node)
        self.images, self.original = images, node.wait_for_findings(images)

    def format_points(self, offsets_mm):
        """Return the `points` field for in-plane offsets from the nodule's original position."""
        x, y, z = self.original.nodules[0].position_mm
        return json.dumps([(x + right, y + down, z) for right, down in offsets_mm])

    def edit_mask(self, operation, offsets_mm=(), nodule_number=1, **fields):
        """Check the SR and the SEG, and return each volume as a fraction of the original one."""
        fields |= {"how": operation, "points": self.format_points(offsets_mm)}
        findings = self.submit(self.images, f"nodules/{nodule_number}/outline", **fields)
        volumes = [nodule.measurement.volume_mm3 for nodule in findings.nodules]
        assert get_sr_values(self.node.get_results(self.images)[-1], "Volume") == volumes
        voxel_count = self.node.get_results(self.images, "SEG")[-1].pixel_array.sum()
        assert voxel_count * VOXEL_VOLUME_MM3 == pytest.approx(sum(volumes), abs=2)
        return [volume / self.original.nodules[0].measurement.volume_mm3 for volume in volumes]


@pytest.fixture
def editor(node):
    images = node.start_from_snapshot(analyze_annotated_study, LARGE_LESION, **SR_AND_SEG)
    return MaskEditor(node, images)


@pytest.mark.parametrize(
    ("operation", "offsets_mm", "min_fraction", "max_fraction"),
    [
        ("tighter", [], 0.7, 0.97),
        ("looser", [], 1.03, 1.4),
        ("cut", [(4, -20), (4, 20)], 0.75, 0.92),
        ("redraw", [(-12, -12), (12, -12), (12, 12), (-12, 12)], 1.25, 1.6),
    ],
)
def test_mask_edit_changes_volume_until_undone(
    editor, operation, offsets_mm, min_fraction, max_fraction
):
    (fraction,) = editor.edit_mask(operation, offsets_mm)
    assert min_fraction < fraction < max_fraction
    restored = editor.undo_last_decision(editor.images)
    assert restored.model_dump_json() == editor.original.model_dump_json()


def test_journey_of_mask_split_edit_join_and_undo(node, editor):
    halves = editor.edit_mask("split", [(1, -20), (1, 20)])
    assert sum(halves) == pytest.approx(1, abs=0.01) and 0.3 < halves[1] < 0.5
    first, second = editor.edit_mask("tighter", nodule_number=2)
    assert first == halves[0] and second < halves[1]
    assert editor.edit_mask("join", other=2) == [pytest.approx(first + second, abs=0.01)]
    for expected_count in (2, 2, 1):
        assert len(editor.undo_last_decision(editor.images).nodules) == expected_count
    assert get_latest_report(node, editor.images) == format_report(editor.original)


def test_mask_cut_beside_nodule_is_refused(editor):
    points = editor.format_points([(30, 0), (30, 9)])
    error_page = editor.try_submit(editor.images, "nodules/1/outline", how="cut", points=points)
    assert "does not cross" in error_page


def test_mask_edit_from_stale_page_is_refused(editor):
    error_page = editor.try_submit(editor.images, "nodules/1/outline", how="looser", seen="stale")
    assert "have changed" in error_page
