"""The DIMSE client against archives that hang, refuse, abort or truncate their answers."""

import threading
from datetime import timedelta

import pytest
from pynetdicom.sop_class import StudyRootQueryRetrieveInformationModelGet

from agent.demo.archive import MemoryArchive
from agent.network.dimse.query_retrieve_scu import DimseArchive
from agent.network.dimse.storage_scp import StorageScp
from agent.network.interfaces import RefusedError, TransferAbortedError, UnreachableError
from tests.support.dicom.series_variants import make_blank_series
from tests.support.environment import TODAY

PENDING = 0xFF00
SLICE_COUNT = 3


class HangingArchive(MemoryArchive):
    def __enter__(self):
        self._stopped = threading.Event()
        return super().__enter__()

    def __exit__(self, *arguments):
        self._stopped.set()
        super().__exit__(*arguments)

    def find(self, event):
        self._stopped.wait(60)
        yield from ()


class QueryRefusingArchive(MemoryArchive):
    def find(self, event):
        yield 0xA700, None


class MatchLimitArchive(MemoryArchive):
    def find(self, event):
        yield from list(super().find(event))[:50]


class StudyUidOmittingArchive(MemoryArchive):
    def find(self, event):
        for status, match in super().find(event):
            del match.StudyInstanceUID
            yield status, match


class CountlessArchive(MemoryArchive):
    """Neither counts nor lists the instances of a series."""

    def find(self, event):
        if event.identifier.QueryRetrieveLevel == "IMAGE":
            yield 0xA900, None
            return
        for status, match in super().find(event):
            match.pop("NumberOfSeriesRelatedInstances", None)
            yield status, match


class TruncatingArchive(MemoryArchive):
    """Omits the last instance, and reports success."""

    def get(self, event):
        images = self.find_matches(event.identifier)[:-1]
        yield len(images)
        yield from ((PENDING, image) for image in images)


class FailOnceArchive(MemoryArchive):
    """Ends its first retrieval with `failure_status` after one instance."""

    failure_status = None

    def get(self, event):
        images, status = self.find_matches(event.identifier), self.failure_status
        self.failure_status = None
        yield len(images)
        yield from ((PENDING, image) for image in images[: 1 if status else None])
        if status:
            yield status, None


class MoveOnlyArchive(MemoryArchive):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._ae.remove_supported_context(StudyRootQueryRetrieveInformationModelGet)


class UnknownDestinationArchive(MemoryArchive):
    def move(self, event):
        yield None, None


class NoRetrievalArchive(MoveOnlyArchive, UnknownDestinationArchive):
    pass


@pytest.fixture
def received_instances():
    return []


@pytest.fixture
def start_archive(live_node, received_instances):
    """A function that starts an archive with one series, and a receiver. It returns the client."""
    live_node.pacs.add(images := make_blank_series(SLICE_COUNT))

    def accept_instance(instance, *_):
        received_instances.append(instance)
        return images[0].StudyInstanceUID

    def start_servers(archive_class, **peer_settings):
        config = live_node.configure(pacs=peer_settings).context.config
        live_node.start_pacs(archive_class)
        receiver = StorageScp(config, accept_instance, on_commitment=lambda *_: None)
        live_node.running.enter_context(receiver.listen())
        return DimseArchive(config, config.peers[0], accept_instance)

    return start_servers


def find_series(client):
    (study,) = client.find_studies(patient_id="PHANTOM-1")
    (series,) = client.find_series(study.uid)
    return series


def test_query_names_unreachable_archive(live_node):
    config = live_node.configure().context.config
    with pytest.raises(UnreachableError, match=r"PACS at 127\.0\.0\.1"):
        DimseArchive(config, config.peers[0], None).find_studies(patient_id="PHANTOM-1")


def test_query_times_out_on_hanging_archive(start_archive):
    client = start_archive(HangingArchive, timeout_seconds=1.5)
    with pytest.raises(TransferAbortedError, match="PACS aborted the query, or did not answer it"):
        client.find_studies(patient_id="PHANTOM-1")


def test_query_reports_failure_status(start_archive):
    with pytest.raises(RefusedError, match="PACS answered the query with status A700"):
        start_archive(QueryRefusingArchive).find_studies(patient_id="PHANTOM-1")


def test_query_splits_date_range_at_match_limit(live_node, start_archive):
    for days_ago in range(1, 70):
        live_node.pacs.add(make_blank_series(1, StudyDate=f"{TODAY - timedelta(days_ago):%Y%m%d}"))
    assert len(start_archive(MatchLimitArchive).find_studies(patient_id="PHANTOM-1")) == 70


def test_query_fails_if_match_limit_cannot_be_avoided(live_node, start_archive):
    for _ in range(59):
        live_node.pacs.add(make_blank_series(1))
    with pytest.raises(TransferAbortedError, match="seems to truncate responses at 50"):
        start_archive(MatchLimitArchive).find_studies(patient_id="PHANTOM-1")


def test_query_rejects_match_without_study_uid(start_archive):
    with pytest.raises(TransferAbortedError, match="without its Study Instance UID"):
        start_archive(StudyUidOmittingArchive).find_studies(patient_id="PHANTOM-1")


def test_query_accepts_series_without_instance_count(start_archive):
    assert find_series(start_archive(CountlessArchive)).instance_count is None


def test_query_reports_refused_instance_level(start_archive):
    client = start_archive(CountlessArchive)
    series = find_series(client)
    with pytest.raises(RefusedError, match="status A900"):
        client.find_instances(series)


@pytest.mark.parametrize(
    ("archive_class", "service"), [(MoveOnlyArchive, "get"), (UnknownDestinationArchive, "move")]
)
def test_retrieval_falls_back_to_other_service(
    start_archive, received_instances, archive_class, service
):
    client = start_archive(archive_class, retrieve=service)
    assert client.retrieve(find_series(client)) == len(received_instances) == SLICE_COUNT


def test_retrieval_reports_first_refusal_if_both_services_fail(start_archive):
    client = start_archive(NoRetrievalArchive, retrieve="move")
    with pytest.raises(RefusedError, match="does not know this node as a move destination"):
        client.retrieve(find_series(client))


def test_retrieval_returns_count_that_archive_sent(start_archive, received_instances):
    client = start_archive(TruncatingArchive)
    assert client.retrieve(find_series(client)) == len(received_instances) == SLICE_COUNT - 1


@pytest.mark.parametrize("service", ["move", "get"])
def test_retrieval_cancelled_by_archive_raises_error(live_node, start_archive, service):
    client = start_archive(FailOnceArchive, retrieve=service)
    live_node.pacs.failure_status = 0xFE00
    with pytest.raises(TransferAbortedError, match="status FE00"):
        client.retrieve(find_series(client))


def test_retrieval_that_fails_midway_is_repeated_with_other_service(
    live_node, start_archive, received_instances
):
    client = start_archive(FailOnceArchive)
    live_node.pacs.failure_status = 0xA702
    assert client.retrieve(find_series(client)) == SLICE_COUNT
    assert len(received_instances) == 1 + SLICE_COUNT
