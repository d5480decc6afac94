"""Which archived studies are retrieved and compared, whatever their descriptions."""

from collections import Counter

import pytest
from pydicom import uid

from agent.demo.archive import LOOPBACK
from agent.demo.synthetic_dicom import build_empty_instance
from agent.reporting.text import findings as findings_text
from tests.support.dicom.series_variants import make_blank_series
from tests.support.environment import format_days_ago
from tests.support.factories import (
    make_annotation_sr,
    make_ct_series,
    make_phantom,
    make_series_without_lungs,
)
from tests.support.screening.pipeline_steps import (
    SMALL_LESION,
    SR_ONLY,
    analyze_datasets,
    annotate_and_analyze,
    count_received_files,
    make_small_lesion_prior,
)


def make_labels(study, series="", body_part=""):
    return {"StudyDescription": study, "SeriesDescription": series, "BodyPartExamined": body_part}


def get_compared_study_uids(findings):
    return [prior.study_uid for prior in findings.priors if not prior.unusable]


def analyze_study_with_archived_prior(node):
    prior = make_ct_series(make_phantom(SMALL_LESION, table_mm=(5, 0, -300)), days_ago=365)
    node.pacs.add(prior)
    annotate_and_analyze(node, images := make_ct_series())
    return prior, images


def test_retrieved_prior_gives_growth_rate(node):
    _, images = node.start_from_snapshot(analyze_study_with_archived_prior, **SR_ONLY)
    (nodule,) = node.wait_for_findings(images).nodules
    assert (nodule.change, nodule.lung_rads, nodule.triage) == ("growing", "4B", "high_risk")
    assert nodule.growth.doubling_time_days == pytest.approx(236, rel=0.3)


def test_retrieved_prior_gets_no_result_of_its_own(node):
    prior, _ = node.start_from_snapshot(analyze_study_with_archived_prior, **SR_ONLY)
    assert node.get_study(prior).state == "prior"
    assert node.get_results(prior) == []


def test_retrieved_prior_is_referenced_by_report(node):
    prior, images = node.start_from_snapshot(analyze_study_with_archived_prior, **SR_ONLY)
    (report,) = node.get_results(images)
    assert report.PertinentOtherEvidenceSequence[0].StudyInstanceUID == prior[0].StudyInstanceUID


def make_study_without_ct(days_ago, modality):
    (image,) = make_blank_series(1, StudyDate=format_days_ago(days_ago).replace("-", ""))
    return [build_empty_instance(image, uid.BasicTextSRStorage, modality)]


def analyze_study_with_twenty_archived_studies(node):
    """Return the images, the UIDs of the usable studies, and the count of the others by reason."""
    annotated = make_ct_series(days_ago=365, **make_labels("CT", "Lung screening protocol"))
    (annotation := make_annotation_sr(annotated)).SeriesDescription = "Low Dose Chest measurements"
    usable_studies = [
        make_ct_series(days_ago=1100, **make_labels("CT NECK", "Neck", "NECK")),
        make_ct_series(days_ago=730, **make_labels("Body", "Abdomen", "ABDOMEN")),
        [*annotated, annotation],
        make_ct_series(StudyTime="070000", AcquisitionTime="070000"),
    ]
    modalities = ["MR", "US", "DX", "CR", "MG", "NM", "SR"]
    unusable_studies = {
        "no_lungs": [
            make_series_without_lungs(days, **make_labels("CT", "Routine")) for days in (40, 50, 60)
        ],
        "no_ct": [make_study_without_ct(*pair) for pair in enumerate(modalities, 70)],
        "too_few_images": [make_ct_series(days_ago=days)[:3] for days in (80, 90)],
        "beyond_limit": [
            make_series_without_lungs(days, **make_labels("CT HEAD")) for days in (1200, 1300, 1400)
        ],
        "doubtful_patient": [make_small_lesion_prior(500, PatientSex="M")],
    }
    for studies in (usable_studies, *unusable_studies.values()):
        for study in studies:
            node.pacs.add(study)
    node.analyze(images := make_ct_series())
    counts = {reason: len(studies) for reason, studies in unusable_studies.items()}
    return images, [study[0].StudyInstanceUID for study in usable_studies], counts


@pytest.fixture
def twenty_archived_studies(node):
    settings = {"priors": {"others": 6}, **SR_ONLY}
    return node.start_from_snapshot(analyze_study_with_twenty_archived_studies, **settings)


def test_prior_selection_compares_every_study_that_shows_lungs(node, twenty_archived_studies):
    images, expected_uids, _ = twenty_archived_studies
    findings = node.wait_for_findings(images)
    assert get_compared_study_uids(findings) == expected_uids
    assert [(nodule.source, nodule.change) for nodule in findings.nodules] == [("prior", "stable")]


def test_prior_selection_gives_reason_for_each_unused_study(node, twenty_archived_studies):
    images, _, expected_counts = twenty_archived_studies
    findings = node.wait_for_findings(images)
    assert len(findings.priors) == 20
    counts = Counter(prior.unusable.code for prior in findings.priors if prior.unusable)
    assert counts == expected_counts
    assert "no CT" in findings_text.format_priors(
        findings
    ) and "beyond the limit" in findings_text.format_priors(findings)


def analyze_study_with_priors_in_two_archives(node):
    oldest, middle, latest = (make_ct_series(days_ago=days) for days in (1100, 730, 365))
    reformat = make_ct_series(
        days_ago=365, StudyInstanceUID=latest[0].StudyInstanceUID, SeriesDescription="Chest COR"
    )
    node.pacs.add([*middle, *reformat, *latest, make_annotation_sr(latest)])
    node.peers["OLD"].add(oldest)
    return oldest, latest, node.analyze(make_ct_series())


@pytest.fixture
def priors_in_two_archives(node):
    archive = {"ae_title": "OLD", "host": LOOPBACK, "roles": ["archive"]}
    settings = {"peers": [archive], "priors": {"limit": 2}, **SR_ONLY}
    return node.start_from_snapshot(analyze_study_with_priors_in_two_archives, **settings)


def test_prior_limit_keeps_oldest_and_latest_across_archives(priors_in_two_archives):
    *priors, findings = priors_in_two_archives
    assert get_compared_study_uids(findings) == [prior[0].StudyInstanceUID for prior in priors]
    assert (findings.nodules[0].source, findings.nodules[0].change) == ("prior", "stable")


def test_prior_retrieval_takes_one_series_and_its_annotation(node, priors_in_two_archives):
    _, latest, _ = priors_in_two_archives
    assert count_received_files(node, latest) == len(latest) + 1


@pytest.mark.parametrize(
    "labels",
    [
        {"SeriesDescription": "Lung screening protocol"},
        make_labels("CT NECK", "", "NECK"),
        make_labels("", "Abdomen", "ABDOMEN"),
        make_labels("Body", "Head", "HEAD"),
    ],
)
def test_offline_analysis_compares_prior_with_any_description(tmp_path, labels):
    prior, images = make_ct_series(days_ago=365, **labels), make_ct_series()
    (nodule,) = analyze_datasets(tmp_path, *prior, *images, make_annotation_sr(images)).nodules
    assert nodule.change == "stable"
