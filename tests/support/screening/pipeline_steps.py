"""Settings, inputs and steps that the tests of the pipeline, of priors and of detection share."""

import tempfile
from pathlib import Path

from sqlalchemy import select

from agent.db.models import ReviewItem
from agent.demo.phantom import Lesion
from agent.pipeline.offline import analyze
from tests.support.dicom.files import encode_file
from tests.support.dicom.structured_reports import get_sr_values
from tests.support.factories import UPPER, make_annotation_sr, make_ct_series, make_phantom
from tests.support.scenarios import analyze_annotated_study

# The default phantom's lesion before it grew.
SMALL_LESION = (Lesion(UPPER, 7),)
# Rendering the other outputs takes most of a revision's time.
SR_ONLY = {"pacs": {"outputs": ["sr"]}}


def make_small_lesion_prior(days_ago=365, **attributes):
    return make_ct_series(make_phantom(SMALL_LESION), days_ago, **attributes)


def annotate_and_analyze(node, images):
    """Send `images` with an annotation of the default phantom's lesion, and return the findings."""
    return node.analyze(images, make_annotation_sr(images))


def start_with_unannotated_study(node):
    """Start `node` with the result of today's unannotated CT, and return its images."""
    return node.start_from_snapshot(
        analyze_annotated_study, make_phantom().lesions, 0, (), **SR_ONLY
    )


def start_with_small_lesion_study(node):
    """Start `node` with the result of last year's unannotated CT, and return its images."""
    return node.start_from_snapshot(analyze_annotated_study, SMALL_LESION, 365, (), **SR_ONLY)


def get_latest_sr_values(node, images, meaning):
    return get_sr_values(node.get_results(images)[-1], meaning)


def get_review_item_kinds(node):
    return set(node.query_rows(select(ReviewItem.kind)))


def count_received_files(node, images):
    return len(
        list(node.context.file_store.get_received_directory(images[0].StudyInstanceUID).iterdir())
    )


def analyze_datasets(output_directory, *datasets, outputs=("sr",)):
    """Run the offline analysis on files whose names sort in the order of `datasets`."""
    with tempfile.TemporaryDirectory() as input_directory:
        for index, dataset in enumerate(datasets):
            Path(input_directory, f"{index:04}.dcm").write_bytes(encode_file(dataset))
        return analyze([Path(input_directory)], output_directory, outputs=outputs)
