"""A failing archive gives an uncertain change with its cause, and a revision once it recovers."""

from contextlib import suppress

import pytest

from agent.network.interfaces import RefusedError, TransferAbortedError
from tests.support.dicom.files import encode_for_inbox
from tests.support.dicom.series_variants import copy_datasets
from tests.support.dicom.structured_reports import get_sr_values
from tests.support.factories import make_annotation_sr, make_ct_series
from tests.support.screening.pipeline_steps import (
    SR_ONLY,
    count_received_files,
    get_latest_sr_values,
    make_small_lesion_prior,
)
from tests.support.simulation import memory_peers
from tests.support.simulation.memory_peers import InMemoryArchive


def abort_queries(pacs, _):
    pacs.aborts_queries = True


def refuse_queries(pacs, _):
    pacs.refuses_queries = True


def truncate_retrievals_silently(pacs, monkeypatch):
    pacs.retrieve_limit, retrieve = 40, InMemoryArchive.retrieve

    def retrieve_without_error(archive, series):
        with suppress(TransferAbortedError):
            retrieve(archive, series)
        return pacs.retrieve_limit

    monkeypatch.setattr(InMemoryArchive, "retrieve", retrieve_without_error)


def send_other_patient(_, monkeypatch):
    def encode_as_other_patient(dataset, sender):
        return encode_for_inbox(*copy_datasets([dataset], PatientID="OTHER"), sender)

    monkeypatch.setattr(memory_peers, "encode_for_inbox", encode_as_other_patient)


def refuse_retrievals(_, monkeypatch):
    def raise_refusal(*_):
        raise RefusedError("PACS refused the retrieval")

    monkeypatch.setattr(InMemoryArchive, "retrieve", raise_refusal)


@pytest.mark.parametrize(
    ("inject_fault", "expected_text"),
    [
        (abort_queries, "Priors were not checked: PACS aborted the query"),
        (refuse_queries, "Priors were not checked: PACS refused the query"),
        (truncate_retrievals_silently, "only 40 of the series' 62 images arrived"),
        (send_other_patient, "the archive sent another patient's images"),
        (refuse_retrievals, "PACS refused the retrieval"),
    ],
)
def test_unavailable_prior_gives_uncertain_change_with_cause(
    node, monkeypatch, inject_fault, expected_text
):
    node.pacs.add(make_small_lesion_prior())
    inject_fault(node.pacs, monkeypatch)
    images = make_ct_series()
    node.start(**SR_ONLY).send(*images, make_annotation_sr(images))
    report, *_ = node.wait_until(lambda: node.get_results(images))
    assert get_sr_values(report, "Change since prior") == ["uncertain"]
    assert expected_text in get_sr_values(report, "Summary")[0]


def analyze_study_during_outage(node):
    node.pacs.add(make_small_lesion_prior())
    node.pacs.is_reachable, images = False, make_ct_series()
    node.send(*images, make_annotation_sr(images))
    node.wait_until_idle(delivered=False)
    return images


def test_archive_recovery_revises_uncertain_result(node):
    images = node.start_from_snapshot(analyze_study_during_outage, **SR_ONLY)
    assert node.wait_for_findings(images, delivered=False).nodules[0].change == "uncertain"
    node.pacs.is_reachable = True
    node.wait_until(lambda: node.wait_for_findings(images).nodules[0].change == "growing")
    assert get_latest_sr_values(node, images, "Change since prior") == ["growing"]


def test_status_reports_archive_outage_until_recovery(node, cli):
    images = node.start_from_snapshot(analyze_study_during_outage, **SR_ONLY)
    node.advance(120)
    output = cli("status", *node.config_option, fails=True)
    assert "The archive cannot be queried: PACS cannot be reached" in output
    assert "delivered" in output
    node.pacs.is_reachable = True
    node.wait_until(lambda: node.wait_for_findings(images).nodules[0].change == "growing")
    assert "nothing is wrong" in cli("status", *node.config_option)


def abort_retrieval_of_uncounted_prior(node, prior):
    """Send a study whose `prior` arrives in part. Returns the study's images."""
    node.pacs.add(prior)
    node.pacs.counts_instances, node.pacs.retrieve_limit = False, 40
    images = make_ct_series()
    node.start(**SR_ONLY).send(*images, make_annotation_sr(images))
    node.run_due_tasks()
    assert count_received_files(node, prior) == 40
    node.pacs.retrieve_limit = None
    return images


def test_prior_lookup_retries_aborted_retrieval_without_count(node):
    images = abort_retrieval_of_uncounted_prior(node, prior := make_small_lesion_prior())
    node.wait_until(lambda: node.wait_for_findings(images).nodules[0].change == "growing")
    assert count_received_files(node, prior) == len(prior)


def test_study_pushed_after_aborted_retrieval_is_analyzed(node):
    abort_retrieval_of_uncounted_prior(node, prior := make_ct_series(days_ago=10))
    assert node.get_study(prior).origin == "prior"
    node.send(*prior)
    assert node.wait_for_findings(prior).lung_rads == "4A"
    assert node.get_results(prior)
