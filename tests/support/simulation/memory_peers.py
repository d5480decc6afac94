"""An `Archive` and a `Destination` in memory. The contract tests run them beside the real ones."""

import io
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

import pydicom

from agent.dicom.elements import get_datetime
from agent.dicom.results.content import make_dataset
from agent.network.interfaces import (
    FILE_MISSING,
    HL7_MEDIA_TYPE,
    STUDY_KEYS,
    ArchivedSeries,
    ArchivedStudy,
    Refused,
    RefusedError,
    Stored,
    TransferAbortedError,
    UnreachableError,
    require_exact_uid,
)
from cadcore.errors import InputError
from tests.support.dicom.files import encode_for_inbox


@dataclass
class MemoryPeer:
    """What another system holds, and the faults that a test has switched on in it."""

    # By SOP Instance UID, in the order of their first arrival.
    objects: dict = field(default_factory=dict)
    hl7_messages: list = field(default_factory=list)
    # The name of every payload that it was offered, refused ones included.
    store_requests: list = field(default_factory=list)

    is_reachable: bool = True
    refuses_queries: bool = False
    aborts_queries: bool = False
    ignores_patient_id: bool = False
    # Otherwise it neither counts nor lists the instances of a series.
    counts_instances: bool = True
    # A retrieval is aborted after this many instances.
    retrieve_limit: int | None = None
    # SOP Instance UIDs or payload names, such as "seg".
    refused_payloads: set = field(default_factory=set)
    # Storing is aborted once it holds this many objects and messages.
    store_limit: int | None = None
    # It deletes this many of the objects that it is next asked to commit to.
    loss_count: int = 0
    # It deletes every object that it is asked to commit to.
    fails_commitment: bool = False
    # It keeps what it is sent, and then aborts instead of responding.
    aborts_after_store: bool = False

    def add(self, datasets):
        self.objects.update({dataset.SOPInstanceUID: dataset for dataset in datasets})

    def commit(self, uids):
        """Return the `uids` that it holds, and the others."""
        for uid in uids if self.fails_commitment else uids[: self.loss_count]:
            self.objects.pop(uid, None)
        self.loss_count = 0
        stored = [uid for uid in uids if uid in self.objects]
        return stored, [uid for uid in uids if uid not in stored]

    def require_reachable(self, name):
        if not self.is_reachable:
            raise UnreachableError(f"{name} cannot be reached")


def ignore_event(point, peer_name, subject=None):
    """The default `on_event`, which a peer calls at each named point of a request."""


def group_by(datasets, keyword):
    groups = {}
    for dataset in datasets:
        groups.setdefault(dataset.get(keyword), []).append(dataset)
    return groups


class InMemoryArchive:
    def __init__(self, peer, config, peer_config, accept, on_event=ignore_event):
        self.name = peer_config.ae_title
        self._peer, self._peer_config, self._accept = peer, peer_config, accept
        self._issuer = config.get_issuer(self.name)
        self._on_event = on_event

    def find_studies(self, *, patient_id="", study_uid="", days=None):
        patient_pattern = "*" if self._peer.ignores_patient_id else patient_id or "*"

        def is_match(dataset):
            when = get_datetime(dataset, "Study")
            return (
                fnmatchcase(str(dataset.get("PatientID", "")), patient_pattern)
                and study_uid in ("", dataset.StudyInstanceUID)
                and (days is None or (when is not None and days[0] <= when.date() <= days[1]))
            )

        studies = []
        for datasets in group_by(filter(is_match, self._query()), "StudyInstanceUID").values():
            match = make_dataset(**{keyword: datasets[0].get(keyword) for keyword in STUDY_KEYS})
            match.ModalitiesInStudy = sorted({dataset.Modality for dataset in datasets})
            studies.append(ArchivedStudy.from_dataset(match, self._issuer))
        return studies

    def find_series(self, study_uid):
        in_study = group_by(self._query(), "StudyInstanceUID").get(require_exact_uid(study_uid), ())
        return [
            ArchivedSeries(
                study_uid,
                series_uid,
                datasets[0].Modality,
                datasets[0].get("SeriesDescription") or "",
                datasets[0].get("BodyPartExamined") or "",
                len(datasets) if self._peer.counts_instances else None,
            )
            for series_uid, datasets in group_by(in_study, "SeriesInstanceUID").items()
        ]

    def find_instances(self, series):
        datasets = self._select_series(self._query(), series)
        if not self._peer.counts_instances:
            raise RefusedError(f"{self.name} does not answer queries for instances")
        return {dataset.SOPInstanceUID for dataset in datasets}

    def retrieve(self, series):
        self._peer.require_reachable(self.name)
        datasets, sent_count = self._select_series(self._peer.objects.values(), series), 0
        self._on_event("retrieval_request", self.name, series.uid)
        for index, dataset in enumerate(datasets[: self._peer.retrieve_limit]):
            if index == len(datasets) // 2:
                self._on_event("retrieve", self.name, series.uid)
            try:
                received = encode_for_inbox(dataset, self.name)
                self._accept(received, self._peer_config, True)
            except (InputError, OSError):
                continue
            sent_count += 1
        if sent_count < len(datasets):
            raise TransferAbortedError(
                f"{self.name} sent {sent_count} of {len(datasets)} instances"
            )
        return sent_count or None

    def _query(self):
        self._on_event("query", self.name)
        self._peer.require_reachable(self.name)
        if self._peer.refuses_queries:
            raise RefusedError(f"{self.name} refused the query")
        if self._peer.aborts_queries:
            raise TransferAbortedError(f"{self.name} aborted the query")
        return list(self._peer.objects.values())

    @staticmethod
    def _select_series(datasets, series):
        uids = require_exact_uid(series.study_uid), require_exact_uid(series.uid)
        return [d for d in datasets if (d.StudyInstanceUID, d.SeriesInstanceUID) == uids]


class InMemoryDestination:
    """Takes HL7 messages if `outputs` has "oru", and DICOM objects otherwise."""

    def __init__(self, peer, name, outputs, commitment=False, on_event=ignore_event):
        self.name, self.outputs = name, outputs
        self._peer, self._commitment, self._on_event = peer, commitment, on_event

    def check(self):
        self._peer.require_reachable(self.name)
        return "it is in memory"

    def send(self, payloads, may_send=lambda _: True):
        self._on_event("connect", self.name)
        self._peer.require_reachable(self.name)
        for payload in payloads:
            if not may_send(payload):
                return
            yield self._store(payload)

    def request_commitment(self, payloads, committed):
        self._peer.require_reachable(self.name)
        self._on_event("commitment", self.name)
        committed(self.name, *self._peer.commit([payload.sop_uid for payload in payloads]))

    def _store(self, payload):
        peer, is_hl7 = self._peer, "oru" in self.outputs
        if payload.media_type != (HL7_MEDIA_TYPE if is_hl7 else "application/dicom"):
            return Refused(f"{self.name} does not accept {payload.media_type}")
        if not payload.path.exists():
            return FILE_MISSING
        peer.store_requests.append(payload.name)
        self._on_event("store_request", self.name, payload)
        stored_count = len(peer.objects) + len(peer.hl7_messages)
        if peer.store_limit is not None and stored_count >= peer.store_limit:
            raise TransferAbortedError(f"{self.name} did not answer the store")
        if peer.refused_payloads & {payload.sop_uid, payload.name}:
            return Refused(f"{self.name} refused the store")
        content = payload.path.read_bytes()
        if is_hl7:
            peer.hl7_messages.append(content.decode())
        else:
            peer.add([pydicom.dcmread(io.BytesIO(content))])
        self._on_event("store", self.name, payload)
        if peer.aborts_after_store:
            raise TransferAbortedError(f"{self.name} did not answer the store")
        return Stored(awaits_commitment=self._commitment)
