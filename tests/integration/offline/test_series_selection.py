"""Which series of a study `analyze` measures. Detection is off where it would be uncached."""

import pydicom
import pytest

from agent.demo.phantom import Lesion
from tests.support.dicom.offline_analysis import analyze_datasets, get_study_uids
from tests.support.dicom.structured_reports import get_sr_values
from tests.support.dicom.third_party_annotations import make_viewer_sr
from tests.support.environment import TODAY
from tests.support.factories import (
    UPPER,
    convert_to_ct_series,
    make_annotation_sr,
    make_ct_series,
    make_phantom,
    scan_phantom,
)


def make_series_of_thickness(slice_mm, **attributes):
    return convert_to_ct_series(scan_phantom(make_phantom(), slice_mm, 1.0), TODAY, **attributes)


def test_selection_prefers_thinnest_axial_series_to_annotated_one(tmp_path):
    thin = make_ct_series()
    study_uids = get_study_uids(thin[0])
    thick = make_series_of_thickness(5, **study_uids)
    scout = make_ct_series(ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"], **study_uids)[:1]
    coronal = make_ct_series(
        ImageOrientationPatient=[1, 0, 0, 0, 0, -1], SliceThickness=0.5, **study_uids
    )
    analyze_datasets(
        [*thick, *scout, *coronal, *thin, make_annotation_sr(thick)],
        tmp_path,
        outputs=("sr", "seg"),
    )
    result = pydicom.dcmread(tmp_path / "out" / "sr.dcm")
    assert get_sr_values(result, "Source series for segmentation") == [thin[0].SeriesInstanceUID]


def test_selection_stays_in_annotated_acquisition(tmp_path):
    annotated = make_series_of_thickness(5)
    repeated = make_ct_series(
        make_phantom(inflation=0.8), AcquisitionTime="090200", **get_study_uids(annotated[0])
    )
    annotation = make_viewer_sr(annotated[21], "POINT", [46.0, 56.0])
    findings = analyze_datasets([*annotated, *repeated, annotation], tmp_path, finder=False)
    assert [nodule["slice_mm"] for nodule in findings["nodules"]] == [5]


def make_two_kernel_study(kernel):
    """Return a 2.5 mm series with `kernel`, and an annotated 1.25 mm series with B45f."""
    thick = make_ct_series(ConvolutionKernel=kernel)
    thin = make_series_of_thickness(1.25, ConvolutionKernel="B45f", **get_study_uids(thick[0]))
    return [*thick, *thin, make_annotation_sr(thin)]


@pytest.mark.parametrize("kernel", ["B30f", "B70f"])
def test_selection_without_prior_prefers_thinner_series(tmp_path, kernel):
    findings = analyze_datasets(make_two_kernel_study(kernel), tmp_path, finder=False)
    assert findings["technique"]["kernel"] == "B45f"


@pytest.mark.parametrize("kernel", ["B30f", "B70f"])
def test_selection_prefers_series_that_matches_prior(tmp_path, kernel):
    prior = make_ct_series(make_phantom([Lesion(UPPER, 7)]), 365, ConvolutionKernel=kernel)
    findings = analyze_datasets([*make_two_kernel_study(kernel), *prior], tmp_path)
    assert (findings["technique"]["kernel"], findings["priors"][0]["differs_in"]) == (kernel, [])
