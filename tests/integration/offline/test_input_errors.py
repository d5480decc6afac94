"""Input that `perinode analyze` rejects, and its messages."""

import pytest
from pydicom import uid

from tests.support.cli_runner import format_at_option
from tests.support.dicom.files import save_datasets
from tests.support.factories import UPPER, make_annotation_sr, make_ct_series, make_phantom


@pytest.mark.parametrize(
    ("select_datasets", "cause"),
    [
        (lambda images: images[:30] + images[31:], "a slice is missing"),
        (lambda images: images[::2], "there are gaps"),
        (lambda images: images + make_ct_series(PatientID="B"), "different Patient IDs"),
        (lambda images: [make_annotation_sr(images)], "no CT image"),
        (
            lambda images: [*images, make_annotation_sr(make_ct_series())],
            "annotates a CT that is not among the files",
        ),
    ],
)
def test_analyze_rejects_unusable_input_with_cause(cli, tmp_path, select_datasets, cause):
    ct_directory = save_datasets(select_datasets(make_ct_series()), tmp_path / "ct")
    at_option = format_at_option(make_phantom().to_scan_position(UPPER))
    assert cause in cli("analyze", ct_directory, at_option, "--out", tmp_path / "out", fails=True)
    assert not (tmp_path / "out" / "seg.dcm").exists()


@pytest.mark.parametrize("end_offset", [100, 400, 1000, -1000])
@pytest.mark.parametrize("is_compressed", [False, True])
def test_analyze_names_truncated_file(cli, tmp_path, end_offset, is_compressed):
    images = make_ct_series()[:12]
    if is_compressed:
        images[-1].compress(uid.JPEGLSLossless)
    path = save_datasets(images, tmp_path / "ct") / f"{images[-1].SOPInstanceUID}.dcm"
    path.write_bytes(path.read_bytes()[:end_offset])
    output = cli("analyze", tmp_path / "ct", "--out", tmp_path / "out", fails=True)
    assert path.name in output and "truncated" in output


def test_analyze_rejects_malformed_position(cli, tmp_path):
    assert "X,Y,Z" in cli("analyze", tmp_path, "--at", "1,2", "--out", tmp_path / "out", fails=True)
