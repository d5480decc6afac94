"""Analysis starts while a scan arrives, and a result never depends on an incomplete scan."""

from contextlib import contextmanager

import numpy as np
import pytest
from pydicom import uid
from pynetdicom import build_context
from sqlalchemy import select

from agent.db.models import Instance, Job
from agent.demo.archive import LOOPBACK
from agent.dicom import pixels
from agent.dicom.directory_reader import read_headers
from agent.dicom.series_selection import build_study_stacks
from agent.network.dimse.associations import create_application_entity
from agent.network.dimse.pynetdicom_patches import OUTGOING_HANDLERS
from agent.network.transfer_tracker import TransferState
from agent.operations.retention import trim_decoded_cache
from agent.pipeline.analysis import job as analysis_job
from agent.runtime import limits
from tests.support.dicom.files import save_datasets
from tests.support.factories import make_annotation_sr, make_ct_series, make_phantom, make_volume
from tests.support.screening.pipeline_steps import SR_ONLY, start_with_unannotated_study

# No test waits this long, so only speculative analysis can give a result.
LONG_DEBOUNCE = {"analysis": {"quiet_seconds": 600, "patience_seconds": 600}, **SR_ONLY}


def compress_images(images, transfer_syntax):
    for image in images:
        image.compress(transfer_syntax, generate_instance_uid=False)
    return images


@contextmanager
def send_without_release(port, datasets):
    syntaxes = {(dataset.SOPClassUID, dataset.file_meta.TransferSyntaxUID) for dataset in datasets}
    contexts = [build_context(*pair) for pair in syntaxes]
    association = create_application_entity("PACS", 120).associate(
        LOOPBACK, port, contexts, "PERINODE", evt_handlers=list(OUTGOING_HANDLERS)
    )
    try:
        assert not any(association.send_c_store(dataset).Status for dataset in datasets)
        yield
    finally:
        association.release()


@pytest.fixture
def speculative_runs(monkeypatch):
    """For each finished run: the transfer state, the instance count, and whether the lookup was done."""
    runs, run_speculatively = [], analysis_job.AnalysisJob._run_speculatively

    def run_and_record(job, transfer_state):
        with job._context.database.read() as session:
            instance_count = len(session.scalars(select(Instance.uid)).all())
            lookup_id = session.scalar(select(Job.id).filter_by(kind="lookup", state="queued"))
        has_more = run_speculatively(job, transfer_state)
        runs.append((transfer_state, instance_count, lookup_id is None))
        return has_more

    monkeypatch.setattr(analysis_job.AnalysisJob, "_run_speculatively", run_and_record)
    return runs


def test_debounce_ends_when_sender_releases_complete_series(live_node, speculative_runs):
    node, images = live_node.start(**LONG_DEBOUNCE), make_ct_series()
    with send_without_release(node.port, [*images, make_annotation_sr(images)]):
        node.wait_until(lambda: (TransferState.IDLE, len(images) + 1, True) in speculative_runs)
        assert node.get_study(images).get_job("analysis").state == "measuring"
    assert len(node.wait_for_findings(images).nodules) == len(node.get_results(images)) == 1


def test_annotation_of_stored_scan_skips_debounce(node):
    images = start_with_unannotated_study(node)
    node.restart(**LONG_DEBOUNCE).send(images[0], make_annotation_sr(images))
    node.advance(5)
    assert node.is_idle()
    assert [nodule.source for nodule in node.wait_for_findings(images).nodules] == ["reader"]


@pytest.mark.parametrize("subset", [slice(0, 30), slice(0, None, 2)], ids=["half", "alternate"])
def test_pause_between_associations_gives_no_result(node, speculative_runs, subset):
    # The slices overlap, so every second one makes a scan without gaps.
    images = make_ct_series(SliceThickness=5)
    node.start(**LONG_DEBOUNCE).send(*images[subset], make_annotation_sr(images[subset]))
    node.advance(5)
    assert (TransferState.CLOSED, len(images[subset]) + 1, True) in speculative_runs
    assert node.get_study(images).get_job("analysis").state == "measuring"
    node.send(*images)
    node.advance(5)
    assert len(node.get_results(images)) == 1
    assert node.wait_for_findings(images).nodules[0].measurement.slice_mm == 2.5


def test_open_transfer_is_prepared_without_decoding_twice(node, monkeypatch, speculative_runs):
    decoded_uids, decode = [], pixels._SliceDecoder._decode_slice

    def decode_and_record(decoder, slice_ref, output):
        decoded_uids.append(slice_ref.header.sop_uid)
        return decode(decoder, slice_ref, output)

    monkeypatch.setattr(pixels._SliceDecoder, "_decode_slice", decode_and_record)
    node.pacs.add(prior := make_ct_series(days_ago=365))
    images = compress_images(make_ct_series(), uid.JPEGLSLossless)
    study_uid, file_store = (
        images[0].StudyInstanceUID,
        node.start(**LONG_DEBOUNCE).context.file_store,
    )
    node.send(*images, make_annotation_sr(images), release=False)
    node.run_due_tasks()
    assert {transfer_state for transfer_state, *_ in speculative_runs} == {TransferState.RECEIVING}
    assert len(list(file_store.get_decoded_directory(study_uid).glob("*.hu"))) == len(images)
    assert any(file_store.get_artifact_directory(prior[0].StudyInstanceUID).glob("lung-map-*"))

    node.context.transfers.record_close({study_uid: len(images) + 1})
    node.advance(5)
    assert node.is_idle()
    assert [nodule.change for nodule in node.wait_for_findings(images).nodules] == ["stable"]
    assert {decoded_uids.count(image.SOPInstanceUID) for image in images} == {1}


@pytest.fixture
def compressed_stack(tmp_path):
    images = compress_images(make_ct_series()[:10], uid.RLELossless)
    return build_study_stacks(read_headers([save_datasets(images, tmp_path / "ct")]))[0]


def test_decoded_cache_is_trimmed_only_above_its_limit(node, monkeypatch, compressed_stack):
    cache_directory = node.configure().context.file_store.get_decoded_directory(
        compressed_stack.series.study_uid
    )
    pixels.open_volume(compressed_stack, cache_directory).voxels[:]
    trim_decoded_cache(node.context)
    assert cache_directory.exists()
    monkeypatch.setattr(limits, "MAX_DECODED_BYTES", 1000)
    trim_decoded_cache(node.context)
    assert not cache_directory.exists()


def test_decoded_cache_replaces_corrupt_slices(tmp_path, compressed_stack):
    pixels.open_volume(compressed_stack, cache_directory := tmp_path / "decoded").voxels[:]
    empty_path, truncated_path, zeroed_path, *_ = sorted(cache_directory.iterdir())
    empty_path.write_bytes(b"")
    truncated_path.write_bytes(truncated_path.read_bytes()[:-9])
    zeroed_path.write_bytes(bytes(zeroed_path.stat().st_size))
    np.testing.assert_array_equal(
        pixels.open_volume(compressed_stack, cache_directory).voxels[:],
        make_volume(make_phantom()).voxels[:10],
    )
