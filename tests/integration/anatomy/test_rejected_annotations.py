"""An annotation on a vessel sets no category, and awaits a radiologist's decision."""

import pytest

from agent.demo.synthetic_dicom import build_annotation_sr
from agent.reporting.text.findings import REVIEW_REASONS
from tests.support.cli_runner import format_at_option
from tests.support.dicom.files import save_datasets
from tests.support.dicom.structured_reports import get_sr_values
from tests.support.factories import UPPER, VESSEL, make_ct_series, make_phantom
from tests.support.web_client import add_users, create_signed_in_client, post_form


def analyze_vessel(cli, directory, *options):
    """The detector is off, because it would take a category from the phantom's nodule."""
    ct_directory = save_datasets(make_ct_series(), directory / "ct")
    return cli.analyze(
        directory / "out", ct_directory, format_at_option(VESSEL), "--no-finder", *options
    )


def test_analyze_sets_no_category_from_vessel(cli, tmp_path):
    findings = analyze_vessel(cli, tmp_path)
    assert (findings["lung_rads"], findings["nodules"], findings["incomplete"]) == (None, [], True)
    assert findings["unanalysed"][0]["seems_to_be"] == "vessel"


def test_analyze_measures_vessel_when_forced(cli, tmp_path):
    findings = analyze_vessel(cli, tmp_path, "--insist")
    assert (len(findings["nodules"]), findings["unanalysed"], findings["incomplete"]) == (
        1,
        [],
        False,
    )


SETTINGS = {"pacs": {"outputs": ["sr"]}}


def analyze_nodule_and_vessel(node):
    """Return the images, and the form fields that identify the rejected annotation."""
    images = make_ct_series()
    findings = node.analyze(
        images, build_annotation_sr(images, [make_phantom().to_scan_position(UPPER), VESSEL])
    )
    (annotation,) = findings.unanalysed
    add_users(node.context)
    return images, {"other": 1, **dict(zip("xyz", annotation.marked_at_mm, strict=True))}


def test_report_is_incomplete_with_rejected_annotation(node):
    images, _ = node.start_from_snapshot(analyze_nodule_and_vessel, **SETTINGS)
    assert "incomplete: a mark awaits" in get_sr_values(node.get_results(images)[0], "Summary")[0]


def test_worklist_offers_review_of_rejected_annotation(node):
    node.start_from_snapshot(analyze_nodule_and_vessel, **SETTINGS)
    client = create_signed_in_client(node.context, "radiologist")
    assert REVIEW_REASONS["unanalysed"] in client.get("/").text
    assert "Measure it anyway" in client.get("/studies/1").text


@pytest.mark.parametrize(("decision", "nodule_count"), [("insist", 2), ("reject", 1)])
def test_journey_decision_on_rejected_annotation_applies_once_until_undone(
    node, decision, nodule_count
):
    images, form = node.start_from_snapshot(analyze_nodule_and_vessel, **SETTINGS)
    client = create_signed_in_client(node.context, "radiologist")
    post_form(client, "/studies/1/marks", decision=decision, **form)
    findings = node.wait_for_findings(images)
    assert (len(findings.nodules), findings.unanalysed) == (nodule_count, ())
    assert REVIEW_REASONS["unanalysed"] not in client.get("/").text
    assert (
        "no longer awaits" in post_form(client, "/studies/1/marks", decision=decision, **form).text
    )
    post_form(client, "/studies/1/undo/1")
    assert node.wait_for_findings(images).incomplete
