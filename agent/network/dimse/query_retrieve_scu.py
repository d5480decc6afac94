"""The Query/Retrieve SCU: hierarchical C-FIND, C-MOVE and C-GET in the Study Root model."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import date, timedelta
from typing import Any

from pydicom import Dataset
from pydicom.datadict import dictionary_description
from pydicom.uid import UID
from pynetdicom import build_context, build_role, evt
from pynetdicom.association import Association
from pynetdicom.sop_class import (  # type: ignore[attr-defined]
    StudyRootQueryRetrieveInformationModelFind as Find,
)
from pynetdicom.sop_class import (  # type: ignore[attr-defined]
    StudyRootQueryRetrieveInformationModelGet as Get,
)
from pynetdicom.sop_class import (  # type: ignore[attr-defined]
    StudyRootQueryRetrieveInformationModelMove as Move,
)

from agent.config import Config, PeerConfig
from agent.dicom.elements import get_datetime, get_text
from agent.dicom.sop_classes import ANNOTATION_CLASSES, CT_CLASSES, DECODABLE_SYNTAXES
from agent.network.dimse.associations import open_association
from agent.network.dimse.pynetdicom_patches import limit_message_size
from agent.network.dimse.storage_scp import handle_c_store
from agent.network.interfaces import (
    COMMON_MATCH_LIMITS,
    MAX_MATCHES,
    SERIES_KEYS,
    STUDY_KEYS,
    UNBOUNDED_DATE_RANGE,
    AcceptCallback,
    ArchivedSeries,
    ArchivedStudy,
    PeerError,
    RefusedError,
    TransferAbortedError,
    format_date_range,
    get_retrieve_timeout_seconds,
    require_exact_uid,
)
from agent.runtime.pluralize import format_count

_STATUS_DESCRIPTIONS = {
    0xA801: "it does not know this node as a move destination",
    0xA700: "it is out of resources",
    0xA701: "it could not count the matches",
    0xFE00: "it cancelled the request",
    0xA702: "it could not send the images",
    0xB000: "some images failed",
}


class DimseArchive:
    """An `Archive` over DIMSE. Each request has its own association, so none idles in a retrieval."""

    def __init__(self, config: Config, peer: PeerConfig, accept: AcceptCallback) -> None:
        self.name, self.peer, self._config, self._accept = peer.ae_title, peer, config, accept

    def find_studies(
        self, *, patient_id: str = "", study_uid: str = "", days: tuple[date, date] | None = None
    ) -> list[ArchivedStudy]:
        """Query at the STUDY level with C-FIND."""
        keys = {"PatientID": patient_id, "StudyInstanceUID": study_uid}
        issuer = self._config.get_issuer(self.name)
        return [
            ArchivedStudy.from_dataset(match, issuer)
            for match in self._find_all_studies(keys, days)
        ]

    def _find_all_studies(
        self, keys: dict[str, str], days: tuple[date, date] | None
    ) -> list[Dataset]:
        """Query for studies, and bisect the date range if the response may be truncated."""
        date_range = format_date_range(days)
        matches = self._find("STUDY", STUDY_KEYS, keys | {"StudyDate": date_range})
        study_dates = sorted(
            study_time.date() for match in matches if (study_time := get_datetime(match, "Study"))
        )
        if len(matches) not in COMMON_MATCH_LIMITS:
            return matches
        low, high = days or UNBOUNDED_DATE_RANGE
        if low == high or not study_dates or not low <= study_dates[0] <= study_dates[-1] <= high:
            return self._find_studies_by_hour(keys | {"StudyDate": date_range}, matches)
        middle = min(study_dates[len(study_dates) // 2], high - timedelta(1))
        for half in ((low, middle), (middle + timedelta(1), high)):
            matches += self._find_all_studies(keys, half)
        return _deduplicate_studies(matches)

    def _find_studies_by_hour(self, keys: dict[str, str], matches: list[Dataset]) -> list[Dataset]:
        """Complete the possibly truncated `matches` with one query for each hour of the day."""
        limit = len(matches)
        for hour in range(24):
            hour_matches = self._find(
                "STUDY", STUDY_KEYS, keys | {"StudyTime": f"{hour:02}0000-{hour:02}5959"}
            )
            if len(hour_matches) == limit:
                raise TransferAbortedError(
                    f"{self.name} seems to truncate responses at {limit:,} matches"
                )
            matches = matches + hour_matches
        return _deduplicate_studies(matches)

    def find_series(self, study_uid: str) -> list[ArchivedSeries]:
        """Query at the SERIES level with C-FIND."""
        matches = self._find(
            "SERIES", SERIES_KEYS, {"StudyInstanceUID": require_exact_uid(study_uid)}
        )
        return [ArchivedSeries.from_dataset(study_uid, match) for match in matches]

    def find_instances(self, series: ArchivedSeries) -> set[str]:
        """Query at the IMAGE level with C-FIND."""
        keys = {
            "StudyInstanceUID": require_exact_uid(series.study_uid),
            "SeriesInstanceUID": require_exact_uid(series.uid),
        }
        return {
            get_text(match, "SOPInstanceUID")
            for match in self._find("IMAGE", ["SOPInstanceUID"], keys)
        }

    def retrieve(self, series: ArchivedSeries) -> int | None:
        """Retrieve with the configured service, and fall back to the other if that is refused."""
        keys = {
            "StudyInstanceUID": require_exact_uid(series.study_uid),
            "SeriesInstanceUID": require_exact_uid(series.uid),
        }
        methods = (
            (self._move, self._get) if self.peer.retrieve == "move" else (self._get, self._move)
        )
        try:
            return methods[0](_build_identifier("SERIES", (), keys))
        except RefusedError as refusal:
            try:
                return methods[1](_build_identifier("SERIES", (), keys))
            except PeerError:
                raise refusal from None

    def _find(
        self, level: str, return_keys: Sequence[str], matching_keys: dict[str, str]
    ) -> list[Dataset]:
        matches = []
        with open_association(self._config.node, self.peer, [build_context(Find)]) as association:
            for status, match in association.send_c_find(
                _build_identifier(level, return_keys, matching_keys), Find
            ):
                if match is None:
                    self._check_status(status, "query")
                else:
                    matches.append(match)
                if len(matches) > MAX_MATCHES:
                    association.abort()
                    raise TransferAbortedError(f"{self.name} returned over {MAX_MATCHES:,} matches")
        key = return_keys[0]
        if not all(get_text(match, key) for match in matches):
            raise TransferAbortedError(
                f"{self.name} returned a match without its {dictionary_description(key)}"
            )
        return matches

    def _move(self, identifier: Dataset) -> int | None:
        with self._open_retrieve_association(Move, []) as association:
            responses = association.send_c_move(identifier, self._config.node.ae_title, Move)
            return self._count_sent_instances([status for status, _ in responses], "C-MOVE")

    def _get(self, identifier: Dataset) -> int | None:
        classes = (*CT_CLASSES, *ANNOTATION_CLASSES)
        # One context for each transfer syntax, so that the archive need not transcode CT.
        contexts = [
            build_context(name, syntax) for name in CT_CLASSES for syntax in DECODABLE_SYNTAXES
        ]
        contexts += [build_context(name, list(DECODABLE_SYNTAXES)) for name in ANNOTATION_CLASSES]
        with self._open_retrieve_association(
            Get,
            contexts,
            ext_neg=[build_role(name, scp_role=True) for name in classes],
            handlers=[
                (
                    evt.EVT_C_STORE,
                    lambda event: handle_c_store(event, self.peer, True, self._accept),
                ),
                (evt.EVT_FSM_TRANSITION, limit_message_size, [self._config.data_dir]),
            ],
        ) as association:
            return self._count_sent_instances(
                [status for status, _ in association.send_c_get(identifier, Get)], "C-GET"
            )

    def _count_sent_instances(self, statuses: list[Dataset], request: str) -> int | None:
        """Return the sent count. Raise if sub-operations failed, which some archives report as success."""
        self._check_status(final_status := statuses[-1], request)
        if unsent_count := (final_status.get("NumberOfFailedSuboperations") or 0) + (
            final_status.get("NumberOfRemainingSuboperations") or 0
        ):
            raise TransferAbortedError(
                f"{self.name} did not send {format_count(unsent_count, 'object')} of the {request}"
            )
        sent_counts = [
            final_status.get(f"NumberOf{kind}Suboperations") for kind in ("Completed", "Warning")
        ]
        return sum(filter(None, sent_counts)) or None

    @contextmanager
    def _open_retrieve_association(
        self, service: str, contexts: list[Any], **options: Any
    ) -> Iterator[Association]:
        refusal = RefusedError(f"{self.name} does not accept {UID(service).name}")
        # Also propose Find, to distinguish a rejected service from an unreachable archive.
        contexts = [build_context(service), build_context(Find), *contexts]
        with open_association(self._config.node, self.peer, contexts, **options) as association:
            if all(context.abstract_syntax != service for context in association.accepted_contexts):
                raise refusal
            association.dimse_timeout = association.network_timeout = get_retrieve_timeout_seconds(
                self.peer
            )
            yield association

    def _check_status(self, status: Dataset, request: str) -> None:
        code = status.get("Status")
        if code is None:
            raise TransferAbortedError(
                f"{self.name} aborted the {request}, or did not answer it in time"
            )
        if code != 0:
            description = f": {_STATUS_DESCRIPTIONS[code]}" if code in _STATUS_DESCRIPTIONS else ""
            error_class = TransferAbortedError if code in (0xB000, 0xFE00) else RefusedError
            raise error_class(
                f"{self.name} answered the {request} with status {code:04X}{description}"
            )


def _deduplicate_studies(matches: list[Dataset]) -> list[Dataset]:
    return list({get_text(match, "StudyInstanceUID"): match for match in matches}.values())


def _build_identifier(
    level: str, return_keys: Sequence[str], matching_keys: dict[str, str]
) -> Dataset:
    identifier = Dataset()
    identifier.QueryRetrieveLevel = level
    if not "".join(matching_keys.values()).isascii():
        identifier.SpecificCharacterSet = "ISO_IR 192"
    for keyword, value in {**dict.fromkeys(return_keys, ""), **matching_keys}.items():
        setattr(identifier, keyword, value)
    return identifier
