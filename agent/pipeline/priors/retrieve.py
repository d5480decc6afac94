"""Retrieves a study's useful series, its annotations and the images that they reference."""

import contextlib
from collections import Counter
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Protocol

from agent.context import AppContext
from agent.db import audit_actions
from agent.db.audit import record_audit
from agent.db.models import Origin
from agent.db.studies import find_study_by_uid
from agent.dicom.body_region import BodyRegion, infer_region_from_text, is_reformat_description
from agent.dicom.completeness import find_truncation_error, is_missing_instances, is_series_complete
from agent.dicom.header import Header
from agent.dicom.series_selection import build_study_stacks, partition_study_objects
from agent.dicom.stack import MIN_SLICE_COUNT
from agent.network.interfaces import (
    Archive,
    ArchivedSeries,
    PeerError,
    RefusedError,
    TransferAbortedError,
)
from agent.runtime import limits
from agent.storage.headers import load_received_headers


class RetrievalSink(Protocol):
    """Receives retrieved instances. `Inbox` implements it."""

    def expect_series(
        self, series: ArchivedSeries, archive: str, origin: Origin
    ) -> AbstractContextManager[None]:
        """Give instances of `series` from `archive` the `origin` meanwhile, and then index them."""

    def drain(self) -> None:
        """Index every instance received so far."""


def rank_chest_series(series: Sequence[ArchivedSeries]) -> list[ArchivedSeries]:
    """Return the `series` that may be stacks: the likeliest chest first, and then by instance count."""
    candidates = [
        candidate
        for candidate in series
        if candidate.modality in ("CT", "") and not candidate.is_own_result
        # A single object may be a whole multi-frame series.
        if candidate.instance_count in (None, 1)
        or MIN_SLICE_COUNT <= (candidate.instance_count or 0) <= 2 * limits.MAX_SERIES_SLICES
    ]
    return sorted(
        candidates,
        key=lambda candidate: (
            is_reformat_description(candidate.description),
            _get_region(candidate) > BodyRegion.UNSTATED,
            candidate.instance_count == 1,
            _get_region(candidate),
            -(candidate.instance_count or 0),
        ),
    )


def _get_region(series: ArchivedSeries) -> BodyRegion:
    return infer_region_from_text(series.description, series.body_part)


class StudyRetriever:
    """Retrieves one study from one archive. It requests only series that are incomplete locally."""

    def __init__(
        self,
        context: AppContext,
        inbox: RetrievalSink,
        archive: Archive,
        study_uid: str,
        origin: Origin,
    ) -> None:
        self._context, self._inbox, self._archive = context, inbox, archive
        self._study_uid, self._origin = study_uid, origin
        self.series = [
            self._fill_instance_count(series) for series in archive.find_series(study_uid)
        ]

    def load_headers(self) -> tuple[Header, ...]:
        """Return the headers of the study's indexed instances."""
        with self._context.database.read() as session:
            study = find_study_by_uid(session, self._study_uid)
            return load_received_headers(session, self._context.file_store, study) if study else ()

    def count_local_instances(self) -> Counter[str]:
        """Return the number of files on disk, by Series Instance UID."""
        return Counter(
            header.series.series_uid for header in self.load_headers() if header.path.exists()
        )

    def retrieve_series(self, series: ArchivedSeries) -> None:
        """Retrieve `series`, and raise `PeerError` unless all of it arrives."""
        is_complete = False
        try:
            with self._inbox.expect_series(series, self._archive.name, self._origin):
                sent_count = self._archive.retrieve(series)
            local_count = self.count_local_instances()[series.uid]
            expected_count = series.instance_count or sent_count or 0
            # A series of another modality may hold objects that the node does not store.
            if series.modality == "CT" and is_missing_instances(local_count, expected_count):
                raise TransferAbortedError(
                    f"only {local_count} of the series' {expected_count} images arrived"
                )
            is_complete = True
        finally:
            with self._context.database.write() as session:
                if study := find_study_by_uid(session, self._study_uid):
                    record_audit(
                        session,
                        self._context.config.node.ae_title,
                        audit_actions.STUDY_FETCHED,
                        study,
                        self._archive.name,
                    )
                    if series.instance_count and series.modality == "CT":
                        study.expected_images = {
                            **study.expected_images,
                            series.uid: series.instance_count,
                        }
                    if is_complete:
                        study.fetched_series = {
                            **study.fetched_series,
                            series.uid: series.instance_count or 0,
                        }

    def retrieve_images(self) -> bool:
        """Retrieve series by rank until one is of a chest. Return False if the study has no candidate."""
        ranked_series = rank_chest_series(self.series)[: limits.MAX_RETRIEVED_SERIES]
        first_error = None
        usable_series = self._list_usable_series()
        for series in ranked_series:
            # Where no description says chest, the lungs may be in any of them.
            if any(
                _get_region(candidate) == BodyRegion.CHEST
                or is_reformat_description(series.description)
                for candidate in usable_series
            ):
                break
            if not self._is_complete(series):
                try:
                    self.retrieve_series(series)
                except PeerError as error:
                    first_error = first_error or error
                usable_series = self._list_usable_series()
        if first_error and not any(
            _get_region(candidate) == BodyRegion.CHEST for candidate in usable_series
        ):
            raise first_error
        return bool(ranked_series)

    def retrieve_incomplete_series(self) -> None:
        """Retrieve each CT series of which only a part is stored."""
        local_counts = self.count_local_instances()
        for series in self.series:
            if (
                series.modality == "CT"
                and local_counts[series.uid]
                and is_missing_instances(local_counts[series.uid], series.instance_count)
            ):
                self.retrieve_series(series)

    def retrieve_annotations(self) -> None:
        """Retrieve the study's annotation series, and the series that they reference."""
        annotation_series = [series for series in self.series if series.is_annotation]
        for series in annotation_series[: limits.MAX_STUDY_SEEDS]:
            if not self._is_complete(series):
                self.retrieve_series(series)
        self.retrieve_referenced_series()

    def retrieve_referenced_series(self) -> None:
        """Retrieve the series that stored annotations reference, if no instance of them is stored."""
        headers = self.load_headers()
        annotations = [header for header in headers if header.kind == "mark"]
        missing_instance_uids = {
            uid for annotation in annotations for uid in annotation.referenced_instances
        }
        missing_instance_uids -= {header.sop_uid for header in headers}
        referenced_series_uids = {
            uid for annotation in annotations for uid in annotation.referenced_series
        }
        local_series_uids = {header.series.series_uid for header in headers}
        if not (missing_instance_uids or referenced_series_uids - local_series_uids):
            return
        for series in self.series:
            is_absent = series.uid not in local_series_uids and (
                series.modality == "CT" or series.is_annotation
            )
            if is_absent and (
                series.uid in referenced_series_uids
                or (
                    missing_instance_uids
                    and missing_instance_uids & self._archive.find_instances(series)
                )
            ):
                self.retrieve_series(series)
        # A retrieved annotation may reference further series.
        if sum(header.kind == "mark" for header in self.load_headers()) > len(annotations):
            self.retrieve_referenced_series()

    def _fill_instance_count(self, series: ArchivedSeries) -> ArchivedSeries:
        """Return `series` with an instance count, from a list of instances if the archive gave none."""
        if series.instance_count is None and (
            series.modality in ("CT", "") or series.is_annotation
        ):
            with contextlib.suppress(RefusedError):
                return replace(
                    series, instance_count=len(self._archive.find_instances(series)) or None
                )
        return series

    def _is_complete(self, series: ArchivedSeries) -> bool:
        """Return whether `series` is stored. Without a count, that needs a successful retrieval."""
        with self._context.database.read() as session:
            study = find_study_by_uid(session, self._study_uid)
        retrieved_count = study.fetched_series.get(series.uid) if study else None
        local_count = self.count_local_instances()[series.uid]
        if series.is_annotation:
            return is_series_complete(max(local_count, retrieved_count or 0), series.instance_count)
        return is_series_complete(
            local_count, series.instance_count, was_retrieved=retrieved_count is not None
        )

    def _list_usable_series(self) -> list[ArchivedSeries]:
        stacks = build_study_stacks(partition_study_objects(self.load_headers()).matching)
        local_series_uids = {
            stack.series.series_uid
            for stack in stacks
            if stack.is_on_disk and not find_truncation_error(stack)
        }
        return [
            series
            for series in self.series
            if series.uid in local_series_uids and self._is_complete(series)
        ]
