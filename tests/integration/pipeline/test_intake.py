"""The order, completeness and type of the instances that a node receives, and restarts."""

import random

from pydicom import uid
from sqlalchemy import select

from agent.db.models import Instance, Result
from agent.demo.synthetic_dicom import build_empty_instance
from agent.dicom.results.source_images import create_uid
from tests.support.dicom.series_variants import copy_with_new_uids, make_blank_series
from tests.support.factories import make_annotation_sr, make_ct_series, make_series_without_lungs
from tests.support.node_base import NO_ARCHIVE
from tests.support.screening.pipeline_steps import SR_ONLY, get_latest_sr_values


def test_intake_accepts_annotation_before_its_ct(node):
    images = make_ct_series()
    node.start(**SR_ONLY).send(make_annotation_sr(images))
    node.wait_until_idle()
    assert node.get_study(images).reason == "the annotated CT has not arrived"
    assert [nodule.source for nodule in node.analyze(images).nodules] == ["reader"]


def test_intake_retrieves_annotated_ct_that_was_never_sent(node):
    node.pacs.add(images := make_ct_series())
    node.start(**SR_ONLY).send(make_annotation_sr(images))
    assert [nodule.source for nodule in node.wait_for_findings(images).nodules] == ["reader"]
    assert len(node.get_results(images)) == 1


def test_intake_retrieves_images_that_only_the_archive_has(node):
    node.pacs.add(images := make_ct_series())
    node.start(**SR_ONLY).analyze(images[:-3], make_annotation_sr(images))
    assert len(node.query_rows(select(Instance).filter_by(kind="ct"))) == len(images)
    assert len(node.get_results(images)) == 1


def test_intake_accepts_shuffled_and_duplicated_single_instance_associations(node):
    studies = first, second = make_ct_series(), make_ct_series(PatientID="B")
    datasets = [*first, *second, *first[:9], *map(make_annotation_sr, studies)]
    random.Random(0).shuffle(datasets)
    node.start(**SR_ONLY)
    for index, dataset in enumerate(datasets, 1):
        node.send(dataset)
        if index % 40 == 0:
            node.run_due_tasks()
    node.wait_until_idle()
    assert [len(node.get_results(images)) for images in studies] == [1, 1]
    assert len(node.query_rows(select(Instance))) == 2 * len(first) + 2


def analyze_series_without_slice_30(node):
    images = make_ct_series()
    node.analyze(images[:30] + images[31:], make_annotation_sr(images))
    return images


def test_series_with_gap_is_refused_with_its_cause(node):
    images = node.start_from_snapshot(analyze_series_without_slice_30)
    assert "slice is missing" in node.wait_for_findings(images).refusal
    assert "slice is missing" in get_latest_sr_values(node, images, "Summary")[0]
    assert node.get_results(images, "SEG") == []


def test_series_with_gap_is_analyzed_when_missing_slice_arrives(node):
    images = node.start_from_snapshot(analyze_series_without_slice_30)
    assert len(node.analyze(images[30:31]).nodules) == 1
    assert len(get_latest_sr_values(node, images, "Volume")) == 1


def test_paused_transfer_gives_no_result_on_partial_lungs(node):
    images = make_ct_series()
    node.start(**SR_ONLY).send(make_annotation_sr(images), *images[25:])
    node.wait_until(lambda: "do not cover" in node.get_study(images).reason)
    assert node.analyze(images[:25]).lungs_covered
    assert len(node.get_results(images)) == 1


def test_resent_annotation_and_own_results_cause_no_revision(node, analyzed_study):
    images = analyzed_study
    own_results = [
        copy_with_new_uids(node.get_results(images, modality), SeriesInstanceUID=create_uid())[0]
        for modality in ("SR", "SEG")
    ]
    node.analyze(images, *own_results, make_annotation_sr(images))
    assert len(node.query_rows(select(Result))) == 1


def test_intake_ignores_head_ct_and_retrieves_no_prior(node):
    node.pacs.add(prior := make_ct_series(days_ago=365))
    head = make_series_without_lungs(
        BodyPartExamined="HEAD", StudyDescription="CT head", SeriesDescription="Brain"
    )
    node.start().analyze(head)
    assert node.get_study(head).state == "ignored"
    assert node.get_study(prior) is None


def test_intake_counts_other_modality_and_retrieves_no_prior(node):
    node.pacs.add(prior := make_ct_series(days_ago=365))
    images = [build_empty_instance(make_blank_series(1)[0], uid.MRImageStorage, "MR")]
    node.start().analyze(images)
    study = node.get_study(images)
    assert (study.state, study.other_object_count) == ("ignored", 1)
    assert node.get_study(prior) is None


def test_restart_resumes_from_inbox_and_outbox(node):
    images, node.pacs.is_reachable = make_ct_series(), False
    node.start(**NO_ARCHIVE).send(*images, make_annotation_sr(images))
    assert node.get_study(images) is None
    assert node.restart(**NO_ARCHIVE).wait_for_findings(images, delivered=False).nodules
    node.stop()
    node.pacs.is_reachable = True
    node.restart().wait_until_idle()
    assert len(node.get_results(images)) == 1
