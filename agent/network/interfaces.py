"""The protocol-independent interfaces of archives and destinations."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import date, datetime
from pathlib import Path
from typing import IO, NamedTuple, Protocol

from pydicom import Dataset

from agent import PRODUCT
from agent.config import Output, PeerConfig, PeerRole
from agent.dicom.elements import get_datetime, get_text
from agent.dicom.patient_identity import PatientIdentity
from agent.dicom.sop_classes import ANNOTATION_MODALITIES

HL7_MEDIA_TYPE = "x-application/hl7-v2+er7"
MAX_MATCHES = 20_000
# An archive may truncate a response at one of these counts, and still report success.
COMMON_MATCH_LIMITS = (50, 100, 200, 250, 256, 300, 500, 512, 1000, 1024, 2000, 2500, 5000, 10_000)
# The return keys of a query. The unique key of its level comes first.
STUDY_KEYS = (
    *("StudyInstanceUID", "PatientID", "IssuerOfPatientID", "PatientName", "PatientBirthDate"),
    *("PatientSex", "StudyDate", "StudyTime", "StudyDescription", "ModalitiesInStudy"),
)
SERIES_KEYS = (
    "SeriesInstanceUID",
    "Modality",
    "SeriesDescription",
    "BodyPartExamined",
    "NumberOfSeriesRelatedInstances",
)
UNBOUNDED_DATE_RANGE = date(1900, 1, 1), date(2200, 1, 1)
_MAX_RETRIEVE_TIMEOUT_SECONDS = 600


class SendingPeer(Protocol):
    """The system or account that sent an object."""

    @property
    def ae_title(self) -> str:
        """The name under which the sender is recorded."""

    @property
    def roles(self) -> Sequence[PeerRole]:
        """The sender's roles, which determine what it may store."""


class IncomingObject(NamedTuple):
    """An object's encoded File Meta Information, and a file positioned at its data set."""

    meta: bytes
    data_set: IO[bytes]


# Arguments: an object, its sender, and whether the node requested it. Returns the object's
# Study Instance UID once the object is on disk.
AcceptCallback = Callable[[IncomingObject, SendingPeer, bool], str]
# Arguments: a destination's name, the SOP Instance UIDs that it committed, and those that failed.
CommitmentCallback = Callable[[str, list[str], list[str]], None]


class PeerError(Exception):
    """A failed request to a peer. Callers branch on the subclass, never on the message."""


class UnreachableError(PeerError):
    """No request was processed, because the peer did not respond or rejected the association."""


class GatewayError(UnreachableError):
    """A proxy got no valid response from the peer, which may nevertheless have processed the request."""


class RefusedError(PeerError):
    """The peer responded with a refusal or a failure status."""


class TransferAbortedError(PeerError):
    """The request was sent, and the response is missing or incomplete."""


@dataclass(frozen=True)
class ArchivedStudy:
    """A study-level match of an archive query."""

    uid: str
    patient: PatientIdentity
    date: datetime | None
    description: str
    modalities: str

    @classmethod
    def from_dataset(cls, match: Dataset, default_issuer: str) -> "ArchivedStudy":
        """Parse `match`. `default_issuer` applies if it has no Issuer of Patient ID."""
        return cls(
            get_text(match, "StudyInstanceUID"),
            PatientIdentity.from_dataset(match).apply_default_issuer(default_issuer),
            get_datetime(match, "Study"),
            get_text(match, "StudyDescription"),
            get_text(match, "ModalitiesInStudy"),
        )

    @property
    def may_contain_ct(self) -> bool:
        """Whether Modalities in Study is empty or includes CT."""
        return not self.modalities or "CT" in self.modalities.split("\\")


@dataclass(frozen=True)
class ArchivedSeries:
    """A series-level match of an archive query. `instance_count` is None if it is not reported."""

    study_uid: str
    uid: str
    modality: str
    description: str
    body_part: str
    instance_count: int | None

    @classmethod
    def from_dataset(cls, study_uid: str, match: Dataset) -> "ArchivedSeries":
        """Parse `match`, a series of the study `study_uid`."""
        uid, modality, description, body_part, count = (get_text(match, key) for key in SERIES_KEYS)
        return cls(
            study_uid,
            uid,
            modality,
            description,
            body_part,
            int(count) if count.isdecimal() else None,
        )

    @property
    def is_own_result(self) -> bool:
        """Whether this product created the series."""
        return self.description.startswith(PRODUCT) and self.modality != "CT"

    @property
    def is_annotation(self) -> bool:
        """Whether the series may hold a reader's annotations."""
        return self.modality in ANNOTATION_MODALITIES and not self.is_own_result


def require_exact_uid(uid: str) -> str:
    """Return `uid`, or raise `RefusedError` if it could match more than one object."""
    if not uid.strip(".") or set(uid) & set("*?\\"):
        raise RefusedError(
            "a query UID must not be empty or contain a wildcard (*, ?) or a backslash"
        )
    return uid


def format_date_range(days: tuple[date, date] | None) -> str:
    """Format an inclusive range as a DICOM query value. None gives "", which matches any date."""
    return "-".join(dict.fromkeys(f"{day:%Y%m%d}" for day in days or ()))


def get_retrieve_timeout_seconds(peer: PeerConfig) -> float:
    """Return the timeout for a retrieval, during which many archives send no pending response."""
    return min(_MAX_RETRIEVE_TIMEOUT_SECONDS, 15 * peer.timeout_seconds)


class Archive(Protocol):
    """A peer that can be queried for studies and can send them.

    Each method returns a complete response or raises `PeerError`. An archive may ignore matching
    keys, so callers must verify the matches.
    """

    @property
    def name(self) -> str:
        """The peer's AE title."""

    def find_studies(
        self, *, patient_id: str = "", study_uid: str = "", days: tuple[date, date] | None = None
    ) -> list[ArchivedStudy]:
        """Return the studies that match all given keys. `days` is an inclusive date range."""

    def find_series(self, study_uid: str) -> list[ArchivedSeries]:
        """Return the series of a study."""

    def find_instances(self, series: ArchivedSeries) -> set[str]:
        """Return the SOP Instance UIDs of `series`."""

    def retrieve(self, series: ArchivedSeries) -> int | None:
        """Retrieve `series` into the node's inbox. Return the count that the archive reports, if any."""


@dataclass(frozen=True)
class Payload:
    """A file to deliver. Only DICOM objects have UIDs."""

    name: str
    path: Path
    media_type: str = "application/dicom"
    sop_class: str | None = None
    sop_uid: str | None = None
    series_uid: str | None = None


@dataclass(frozen=True)
class Stored:
    """The outcome for a payload that the destination accepted."""

    # True if a storage commitment request must follow.
    awaits_commitment: bool = False


@dataclass(frozen=True)
class Refused:
    """The outcome for a payload that was not stored. `cause` contains no patient data."""

    cause: str
    # True if the response does not rule out that the destination stored it.
    may_be_stored: bool = False


SendCallback = Callable[[Payload], bool]


def allow_send(_payload: Payload) -> bool:
    """The `SendCallback` that permits every payload."""
    return True


class Destination(Protocol):
    """A peer that receives results."""

    @property
    def name(self) -> str:
        """The peer's name in commands and in the database."""

    @property
    def outputs(self) -> Sequence[Output]:
        """The kinds of result object that the peer is configured to receive."""

    def check(self) -> str:
        """Test the peer and return a summary for `perinode check`, or raise `PeerError`."""

    def send(
        self, payloads: Sequence[Payload], may_send: SendCallback = allow_send
    ) -> Iterator[Stored | Refused]:
        """Send `payloads` in order, and yield the outcome of each. Sending is idempotent.

        `may_send` is called immediately before each store, and ends the batch by returning False.

        Raises `TransferAbortedError` if the current payload got no response, and `UnreachableError`
        if it was not sent.
        """

    def request_commitment(
        self, payloads: Sequence[Payload], on_commitment: CommitmentCallback
    ) -> None:
        """Request storage commitment for `payloads` whose outcome had `awaits_commitment`."""


FILE_MISSING = Refused("the file is missing from the outbox")
