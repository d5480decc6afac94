"""The behaviour that every `Archive` has: the real clients against servers, and the fake."""

import io
from dataclasses import replace
from datetime import timedelta

import pydicom
import pytest

from agent.network.dimse.storage_scp import StorageScp
from agent.network.interfaces import (
    ArchivedSeries,
    RefusedError,
    TransferAbortedError,
    UnreachableError,
)
from agent.network.peers import build_archives
from cadcore.errors import InputError
from tests.integration.network.scripted_peers import ScriptedDicomwebServer, ScriptedDimseServer
from tests.support.dicom.small_series import make_small_series
from tests.support.environment import TODAY
from tests.support.peers.dicomweb import make_dicomweb_settings
from tests.support.simulation.memory_peers import InMemoryArchive, MemoryPeer

PRIOR = make_small_series(3, days_ago=365)
CURRENT = make_small_series(2)
OTHER_PATIENT = make_small_series(PatientID="B")
PRIOR_SERIES = ArchivedSeries(
    PRIOR[0].StudyInstanceUID, PRIOR[0].SeriesInstanceUID, "CT", "", "", 3
)
PRIOR_UIDS = [image.SOPInstanceUID for image in PRIOR]

QUERIES = {
    "studies": lambda archive: archive.find_studies(patient_id="PHANTOM-1"),
    "series": lambda archive: archive.find_series(PRIOR_SERIES.study_uid),
    "instances": lambda archive: archive.find_instances(PRIOR_SERIES),
}
REQUESTS = QUERIES | {"retrieve": lambda archive: archive.retrieve(PRIOR_SERIES)}

on_each_query_protocol = pytest.mark.parametrize("protocol", ["memory", "DIMSE", "DICOMweb"])
on_each_retrieve_protocol = pytest.mark.parametrize(
    "protocol", ["memory", "DIMSE", "DIMSE C-GET", "DICOMweb"]
)


class RecordingIntake:
    def __init__(self):
        self.accepted_uids, self.rejected_uids = [], set()

    def accept(self, received, sender, _is_requested):
        assert sender.ae_title == "PACS"
        dataset = pydicom.dcmread(io.BytesIO(received.meta + received.data_set.read()))
        if dataset.SOPInstanceUID in self.rejected_uids:
            raise InputError("the instance is invalid")
        self.accepted_uids.append(dataset.SOPInstanceUID)
        return dataset.StudyInstanceUID


@pytest.fixture
def intake():
    return RecordingIntake()


@pytest.fixture
def create_archive(protocol, live_node, intake):
    """A function that takes the switches of `MemoryPeer`, and returns a client of such a peer."""

    def create_archive(**switches):
        peer = MemoryPeer(**switches)
        peer.add([*PRIOR, *CURRENT, *OTHER_PATIENT])
        if protocol == "DICOMweb":
            server_class, settings = ScriptedDicomwebServer, make_dicomweb_settings(live_node)
        else:
            service = "get" if protocol == "DIMSE C-GET" else "move"
            server_class, settings = ScriptedDimseServer, {"pacs": {"retrieve": service}}
        config = live_node.configure(**settings).context.config
        if protocol == "memory":
            return InMemoryArchive(peer, config, config.peers[0], intake.accept)
        if peer.is_reachable:
            server = server_class(peer, live_node.port, live_node.pacs_port)
            live_node.resources.enter_context(server)
        if protocol == "DIMSE":
            live_node.resources.enter_context(StorageScp(config, intake.accept, None).listen())
        return build_archives(config, intake.accept)[0]

    return create_archive


def find_study_uids(archive, **query):
    return sorted(study.uid for study in archive.find_studies(**query))


def get_study_uids(*studies):
    return sorted(images[0].StudyInstanceUID for images in studies)


@on_each_query_protocol
def test_archive_finds_studies_by_patient_id(create_archive):
    archive = create_archive()
    assert find_study_uids(archive, patient_id="PHANTOM-1") == get_study_uids(PRIOR, CURRENT)
    assert find_study_uids(archive, patient_id="unknown") == []


@on_each_query_protocol
def test_archive_finds_studies_by_date_range(create_archive):
    archive, expected = create_archive(), get_study_uids(CURRENT, OTHER_PATIENT)
    assert find_study_uids(archive, days=(TODAY - timedelta(1), TODAY)) == expected
    assert find_study_uids(archive, days=(TODAY, TODAY)) == expected


@on_each_query_protocol
def test_archive_describes_study_found_by_uid(create_archive):
    (study,) = create_archive().find_studies(study_uid=PRIOR_SERIES.study_uid)
    assert (study.uid, study.patient.id) == (PRIOR_SERIES.study_uid, "PHANTOM-1")
    assert study.date.date() == TODAY - timedelta(365)
    assert (study.description, study.modalities) == (PRIOR[0].StudyDescription, "CT")


@on_each_query_protocol
def test_archive_lists_series_of_study(create_archive):
    expected = replace(
        PRIOR_SERIES,
        description=PRIOR[0].get("SeriesDescription", ""),
        body_part=PRIOR[0].get("BodyPartExamined", ""),
    )
    assert create_archive().find_series(PRIOR_SERIES.study_uid) == [expected]


@on_each_query_protocol
def test_archive_lists_instances_of_series(create_archive):
    assert create_archive().find_instances(PRIOR_SERIES) == set(PRIOR_UIDS)


@on_each_query_protocol
def test_archive_refuses_wildcard_uid(create_archive):
    archive = create_archive()
    with pytest.raises(RefusedError, match="wildcard"):
        archive.find_series("1.2.*")
    with pytest.raises(RefusedError, match="wildcard"):
        archive.retrieve(replace(PRIOR_SERIES, uid="*"))


@on_each_query_protocol
def test_archive_returns_other_patients_if_peer_ignores_patient_id(create_archive):
    study_uids = find_study_uids(create_archive(ignores_patient_id=True), patient_id="PHANTOM-1")
    assert study_uids == get_study_uids(PRIOR, CURRENT, OTHER_PATIENT)


@on_each_query_protocol
def test_archive_has_no_count_or_list_if_peer_does_not_count_instances(create_archive):
    archive = create_archive(counts_instances=False)
    (series,) = archive.find_series(PRIOR_SERIES.study_uid)
    assert series.instance_count is None
    with pytest.raises(RefusedError, match="PACS"):
        archive.find_instances(series)


@on_each_query_protocol
@pytest.mark.parametrize(
    ("switches", "requests", "error"),
    [
        ({"is_reachable": False}, REQUESTS, UnreachableError),
        ({"refuses_queries": True}, QUERIES, RefusedError),
        ({"aborts_queries": True}, QUERIES, TransferAbortedError),
    ],
    ids=["unreachable", "refused", "aborted"],
)
def test_archive_raises_instead_of_returning_partial_response(
    create_archive, switches, requests, error
):
    archive = create_archive(**switches)
    for send_request in requests.values():
        with pytest.raises(error, match="PACS"):
            send_request(archive)


@on_each_retrieve_protocol
def test_archive_retrieves_series_through_intake(create_archive, intake):
    assert create_archive().retrieve(PRIOR_SERIES) == 3
    assert intake.accepted_uids == PRIOR_UIDS


@on_each_retrieve_protocol
def test_archive_raises_after_aborted_retrieval(create_archive, intake):
    with pytest.raises(TransferAbortedError, match="PACS"):
        create_archive(retrieve_limit=2).retrieve(PRIOR_SERIES)
    assert intake.accepted_uids == PRIOR_UIDS[:2]


@on_each_retrieve_protocol
def test_archive_continues_and_raises_after_rejected_instance(create_archive, intake):
    intake.rejected_uids = {PRIOR_UIDS[0]}
    with pytest.raises(TransferAbortedError, match="PACS"):
        create_archive().retrieve(PRIOR_SERIES)
    assert intake.accepted_uids == PRIOR_UIDS[1:]
