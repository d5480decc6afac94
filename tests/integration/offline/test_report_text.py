"""The report's text, word for word, for one growing and two small stable nodules."""

import pytest

from agent.demo.phantom import Lesion
from agent.pipeline.offline import analyze
from agent.reporting.text.report import format_report
from cadcore.interpretations import ExaminationInterpretation
from tests.support.dicom.files import save_datasets
from tests.support.environment import TODAY
from tests.support.factories import LOWER, UPPER, make_annotation_sr, make_ct_series, make_phantom

SMALL_LESIONS = [Lesion(LOWER, 4.5), Lesion((-92, 38, -52), 4.5)]
PHANTOM = make_phantom([*SMALL_LESIONS, Lesion(UPPER, 11)])


@pytest.fixture(scope="module")
def images():
    return make_ct_series(PHANTOM)


@pytest.fixture(scope="module")
def findings(images, tmp_path_factory):
    directory = tmp_path_factory.mktemp("report")
    prior = make_ct_series(make_phantom([*SMALL_LESIONS, Lesion(UPPER, 7)]), 365)
    save_datasets([*prior, *images, make_annotation_sr(images, PHANTOM)], directory / "ct")
    findings = analyze([directory / "ct"], directory / "out", outputs=())
    return findings.replace(interpretation=ExaminationInterpretation(coronary_calcium="severe"))


@pytest.fixture
def sections(findings):
    names = "header", "findings", "impression", "notes"
    return dict(zip(names, format_report(findings).split("\n\n"), strict=True))


def format_prior_date(findings):
    acquired = findings.priors[0].acquired
    return f"{acquired.day} {acquired:%B %Y}"


def test_report_header_has_technique_and_comparison(findings, sections):
    assert findings.priors[0].acquired.date() < TODAY
    assert sections["header"] == (
        f"Technique: Chest CT without contrast, 2.5 mm slices.\nComparison: {format_prior_date(findings)}."
    )


def test_report_lists_worst_nodule_first(findings, sections):
    nodule = findings.nodules[2]
    current, prior = nodule.measurement, nodule.history[0].measurement
    assert sections["findings"].splitlines()[1] == (
        f"Nodule 3. Right upper or middle lobe, series 1, image {nodule.image_number}: solid, "
        f"{current.long_axis_mm} x {current.short_axis_mm} mm (mean {current.mean_diameter_mm} mm), "
        f"{current.volume_mm3} mm3, grown from {prior.mean_diameter_mm} mm "
        f"on {format_prior_date(findings)}, "
        f"volume doubling time {nodule.growth.doubling_time_days} days."
    )


def test_report_image_number_is_slice_of_calipers(findings, images):
    nodule = findings.nodules[2]
    (image,) = (image for image in images if image.InstanceNumber == nodule.image_number)
    assert image.ImagePositionPatient[2] == nodule.measurement.calipers.long_ends[0][2]


def test_report_groups_small_stable_nodules_in_one_line(sections):
    line = sections["findings"].splitlines()[2]
    assert line.startswith("Small stable solid nodules, series 1: ")
    assert line.count(" mm (nodule") == 2


def test_report_lists_coronary_calcium_after_nodules(sections):
    assert sections["findings"].splitlines()[3:] == ["Coronary calcium: severe."]


def test_report_impression_has_category_and_s_modifier(sections):
    assert sections["impression"].startswith(
        "Impression:\nLung-RADS 4B (provisional).\nGrowing solid"
    )
    assert "(S): severe coronary calcium." in sections["impression"]


@pytest.mark.parametrize("note", ["The lobe is estimated", "not a cleared medical device"])
def test_report_ends_with_each_note_once(sections, note):
    assert sections["notes"].count(note) == 1
