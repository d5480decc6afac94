"""An archive over QIDO-RS and WADO-RS."""

import logging
from collections.abc import Sequence
from datetime import date, timedelta
from urllib.parse import quote

import httpx
from pydicom import Dataset
from pydicom.datadict import dictionary_description

from agent.config import Config, PeerConfig
from agent.dicom.elements import get_datetime, get_text
from agent.network.dicomweb.client import DICOM_JSON, open_client, read_json_datasets, send_request
from agent.network.dicomweb.multipart import BodyPart, MultipartReader
from agent.network.dimse.storage_scp import to_incoming_object
from agent.network.interfaces import (
    COMMON_MATCH_LIMITS,
    MAX_MATCHES,
    SERIES_KEYS,
    STUDY_KEYS,
    UNBOUNDED_DATE_RANGE,
    AcceptCallback,
    ArchivedSeries,
    ArchivedStudy,
    RefusedError,
    TransferAbortedError,
    format_date_range,
    get_retrieve_timeout_seconds,
    require_exact_uid,
)
from cadcore.errors import InputError

log = logging.getLogger(__name__)

_PAGE_SIZE = 200
_ANY_DICOM = 'multipart/related; type="application/dicom"'


class DicomwebArchive:
    """An `Archive` over DICOMweb."""

    def __init__(self, config: Config, peer: PeerConfig, accept: AcceptCallback) -> None:
        self.name, self._peer, self._config, self._accept = peer.ae_title, peer, config, accept

    def find_studies(
        self, *, patient_id: str = "", study_uid: str = "", days: tuple[date, date] | None = None
    ) -> list[ArchivedStudy]:
        """Search for studies with QIDO-RS."""
        keys = {
            "PatientID": patient_id,
            "StudyInstanceUID": study_uid,
            "StudyDate": format_date_range(days),
        }
        matches = self._search(
            "studies", STUDY_KEYS, {key: value for key, value in keys.items() if value}, days
        )
        return [
            ArchivedStudy.from_dataset(match, self._config.get_issuer(self.name))
            for match in matches
        ]

    def find_series(self, study_uid: str) -> list[ArchivedSeries]:
        """Search for the series of a study with QIDO-RS."""
        matches = self._search(f"studies/{_quote_uid(study_uid)}/series", SERIES_KEYS, {})
        return [ArchivedSeries.from_dataset(study_uid, match) for match in matches]

    def find_instances(self, series: ArchivedSeries) -> set[str]:
        """Search for the instances of `series` with QIDO-RS."""
        matches = self._search(f"{_build_series_path(series)}/instances", ["SOPInstanceUID"], {})
        return {get_text(match, "SOPInstanceUID") for match in matches}

    def retrieve(self, series: ArchivedSeries) -> int | None:
        """Retrieve with WADO-RS in the stored transfer syntax, or uncompressed if that is refused."""
        timeout = httpx.Timeout(
            self._peer.timeout_seconds, read=get_retrieve_timeout_seconds(self._peer)
        )
        with open_client(self._config.node, self._peer) as client:
            for media_type in (f"{_ANY_DICOM}; transfer-syntax=*", _ANY_DICOM):
                options = {"headers": {"Accept": media_type}, "timeout": timeout}
                with send_request(
                    client, self.name, "GET", _build_series_path(series), **options
                ) as response:
                    if response.status_code in (200, 206):
                        return self._receive_instances(response)
                if response.status_code not in (400, 406):
                    break
        raise RefusedError(f"{self.name} answered the retrieval with HTTP {response.status_code}")

    def _receive_instances(self, response: httpx.Response) -> int:
        accepted: list[bool] = []

        def accept_part(part: BodyPart) -> None:
            try:
                self._accept(to_incoming_object(self.name, part.file), self._peer, True)
            except InputError as error:
                log.warning("Refused an object from %s: %s", self.name, error)
                accepted.append(False)
            else:
                accepted.append(True)

        try:
            reader = MultipartReader(
                response.headers.get("content-type", ""), accept_part, self._config.data_dir
            )
            for chunk in response.iter_raw():
                reader.write(chunk)
            reader.close()
        except (InputError, OSError) as error:
            raise TransferAbortedError(
                f"the retrieval from {self.name} failed: {getattr(error, 'strerror', error)}"
            ) from None
        if response.status_code == 206 or not all(accepted):
            raise TransferAbortedError(
                f"{self.name} sent an incomplete series, or instances that cannot be read"
            )
        return len(accepted)

    def _search(
        self,
        path: str,
        return_keys: Sequence[str],
        keys: dict[str, str],
        days: tuple[date, date] | None = None,
    ) -> list[Dataset]:
        """Read pages until one is empty, since a server may shorten any page without a warning."""
        matches_by_uid: dict[str, Dataset] = {}
        with open_client(self._config.node, self._peer) as client:
            offset, is_truncated = 0, False
            while True:
                page, has_warning = self._fetch_page(
                    client, path, return_keys, keys | {"offset": str(offset)}
                )
                if not page:
                    return list(matches_by_uid.values())
                if page.keys() <= matches_by_uid.keys():
                    break
                matches_by_uid |= page
                offset, is_truncated = (
                    offset + len(page),
                    has_warning or len(page) in COMMON_MATCH_LIMITS,
                )
                if offset > MAX_MATCHES:
                    raise TransferAbortedError(f"{self.name} returned over {MAX_MATCHES:,} matches")
            # The server ignores `offset`, so verify that its single page is complete.
            extra_pages = (
                self._fetch_page(client, path, return_keys, keys | {"StudyDate": date_range})[0]
                for date_range in _get_uncovered_date_ranges(matches_by_uid, days)
            )
            if is_truncated or any(
                extra_page.keys() - matches_by_uid.keys() for extra_page in extra_pages
            ):
                raise TransferAbortedError(
                    f"{self.name} ignores `offset`, and its response is truncated"
                )
        return list(matches_by_uid.values())

    def _fetch_page(
        self, client: httpx.Client, path: str, return_keys: Sequence[str], keys: dict[str, str]
    ) -> tuple[dict[str, Dataset], bool]:
        """Return one page's matches by UID, and whether the server warns that there are more."""
        query = keys | {"limit": _PAGE_SIZE, "includefield": list(return_keys)}
        with send_request(
            client, self.name, "GET", path, params=query, headers={"Accept": DICOM_JSON}
        ) as response:
            if response.status_code not in (200, 204):
                raise RefusedError(
                    f"{self.name} answered the query with HTTP {response.status_code}"
                )
            page = {
                get_text(match, return_keys[0]): match
                for match in read_json_datasets(response, self.name)
            }
        if "" in page:
            raise TransferAbortedError(
                f"{self.name} returned a match without its {dictionary_description(return_keys[0])}"
            )
        return page, response.headers.get("warning", "").startswith("299")


def _get_uncovered_date_ranges(
    matches_by_uid: dict[str, Dataset], days: tuple[date, date] | None
) -> list[str]:
    """Return the date ranges before and after the matches, where truncated studies would be."""
    study_dates = [
        study_time.date()
        for match in matches_by_uid.values()
        if (study_time := get_datetime(match, "Study"))
    ]
    low, high = days or UNBOUNDED_DATE_RANGE
    if not (study_dates and low <= min(study_dates) <= max(study_dates) <= high):
        return []
    date_ranges = (low, min(study_dates) - timedelta(1)), (max(study_dates) + timedelta(1), high)
    return [
        format_date_range(date_range)
        for date_range in date_ranges
        if date_range[0] <= date_range[1]
    ]


def _quote_uid(uid: str) -> str:
    return quote(require_exact_uid(uid), safe="")


def _build_series_path(series: ArchivedSeries) -> str:
    return f"studies/{_quote_uid(series.study_uid)}/series/{_quote_uid(series.uid)}"
