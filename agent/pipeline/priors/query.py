"""Finds a patient's priors in the archives, retrieves some, and gives the reason for each other."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime, timedelta

from sqlalchemy import select

from agent.context import AppContext
from agent.db import audit_actions
from agent.db.audit import record_audit
from agent.db.models import Patient, Study
from agent.db.patients import (
    find_or_add_patient,
    get_patient_identity,
    get_record_ids,
    resolve_merged_patient,
)
from agent.db.studies import (
    find_study_by_uid,
    get_patient_studies,
    is_uploaded,
)
from agent.dicom.body_region import infer_region_from_text
from agent.dicom.patient_identity import PatientIdentity
from agent.network.interfaces import Archive, ArchivedStudy, PeerError
from agent.pipeline.invalidation import move_study, withdraw_study
from agent.pipeline.prior_selection import select_priors
from agent.pipeline.priors.retrieve import RetrievalSink, StudyRetriever, rank_chest_series
from agent.runtime import limits
from agent.storage.file_store import hash_uid
from agent.storage.tombstones import was_erased
from cadcore.analysis.clinical_context import PriorSearchResult
from cadcore.findings import PriorStudy
from cadcore.reasons import Reason, make_reason

LocatedStudy = tuple[ArchivedStudy, list[Archive]]


class PriorQuery:
    """Queries `archives` for the priors of `study`, and retrieves the selected ones."""

    def __init__(
        self, context: AppContext, inbox: RetrievalSink, archives: Sequence[Archive], study: Study
    ) -> None:
        self._context, self._inbox, self._archives, self._study = context, inbox, archives, study
        # The error message of each archive whose query failed, by its name.
        self.errors: dict[str, str] = {}
        # Why selected priors were not retrieved, where another attempt may succeed.
        self._retrieval_errors: list[str] = []
        self._excluded_priors: dict[str, PriorStudy] = {}
        with context.database.read() as session:
            rows = select(Patient).where(Patient.id.in_(get_record_ids(session, study.patient_id)))
            self._identities = [
                identity
                for row in session.scalars(rows)
                if (identity := get_patient_identity(row)).has_valid_id
            ]
            self._local_studies = get_patient_studies(session, study.patient_id)

    @property
    def failures(self) -> list[str]:
        """The messages of the failed queries and retrievals. Any of them calls for a retry."""
        return [*self.errors.values(), *self._retrieval_errors]

    def build_result(self) -> PriorSearchResult:
        """Return the failures and the excluded priors that `run` has collected."""
        error_text = "; ".join(self.errors.values())
        # Above the limit, keep those that may show the lungs, and then the latest.
        excluded_priors = sorted(
            self._excluded_priors.values(),
            key=lambda prior: (prior.may_show_lungs, prior.acquired or datetime.min),
        )
        return PriorSearchResult(
            unchecked=make_reason("query_failed", cause=error_text) if error_text else None,
            unusable=tuple(excluded_priors[-limits.MAX_LISTED_PRIORS :]),
        )

    def run(self) -> None:
        """Query each archive, and retrieve each selected prior from the first that can provide it."""
        located_studies: dict[str, LocatedStudy] = {}
        for archive in self._archives:
            try:
                for match in self._find_patient_studies(archive):
                    located_studies.setdefault(match.uid, (match, []))[1].append(archive)
            except PeerError as error:
                self._record_error(archive, error)
        if self._identities and not self.errors:
            for study in self._local_studies:
                was_archived = study.origin != "live" or study.expected_images
                if was_archived and not is_uploaded(study) and study.uid not in located_studies:
                    self._trace_missing_study(study)
        earlier_studies = [
            located for located in located_studies.values() if self._is_earlier(located[0])
        ]
        for match, archives in self._select_priors(earlier_studies):
            reasons, error_count = [], len(self._retrieval_errors)
            for archive in archives:
                if (reason := self._retrieve_prior(archive, match)) is None:
                    # Another archive has provided it, so the failures need no retry.
                    del self._retrieval_errors[error_count:]
                    break
                reasons.append(reason)
            else:
                self._exclude_prior(match, reasons[0])

    def _record_error(self, archive: Archive, error: PeerError) -> None:
        self.errors[archive.name] = str(error)

    def _exclude_prior(self, match: ArchivedStudy, reason: Reason) -> None:
        self._excluded_priors[match.uid] = PriorStudy(
            study_uid=match.uid, acquired=match.date, unusable=reason
        )

    def _find_patient_studies(self, archive: Archive) -> list[ArchivedStudy]:
        """Return the patient's studies. Each is checked, since archives match loosely and ignore issuers."""
        matches = []
        for identity in self._identities:
            for match in archive.find_studies(patient_id=identity.id):
                if self._may_be_same_patient(match.patient):
                    matches.append(match)
                elif (
                    match.patient.has_same_id(identity)
                    and self._is_earlier(match)
                    and match.may_contain_ct
                ):
                    self._record_identity_conflict(match, archive)
        return matches

    def _may_be_same_patient(self, archived_identity: PatientIdentity) -> bool:
        """Tolerate a missing ID or another name in a query response, since the images are checked later."""
        return not archived_identity.id or any(
            archived_identity.has_same_id(identity)
            and not set(archived_identity.find_conflicts(identity)) - {"name"}
            for identity in self._identities
        )

    def _record_identity_conflict(self, match: ArchivedStudy, archive: Archive) -> None:
        """Exclude `match`, and create a patient record for it that a user can merge with this one."""
        with self._context.database.write() as session:
            same_id_patient = find_or_add_patient(
                session, self._context.config, match.patient, archive.name, False
            )
            self._exclude_prior(
                match,
                make_reason(
                    "doubtful_patient", patient=resolve_merged_patient(session, same_id_patient).id
                ),
            )

    def _is_earlier(self, match: ArchivedStudy) -> bool:
        """Compare dates only, since the images have the exact time. A future date counts as unknown."""
        study, tomorrow = self._study, self._context.config.get_today() + timedelta(1)
        if match.uid == study.uid or match.date is None or study.acquired is None:
            return match.uid != study.uid
        latest_date = max(study.acquired, study.study_date or study.acquired).date()
        return match.date.date() <= latest_date or match.date.date() > tomorrow

    def _trace_missing_study(self, local_study: Study) -> None:
        """Reassign, withdraw or exclude `local_study`, which the archives no longer list for the patient."""
        for archive in self._archives:
            try:
                matches = [
                    match
                    for match in archive.find_studies(study_uid=local_study.uid)
                    if match.uid == local_study.uid
                ]
                if matches and not self._may_be_same_patient(matches[0].patient):
                    self._reassign_study(local_study, matches[0], archive)
            except PeerError as error:
                self._record_error(archive, error)
                return
            if matches:
                return
        with self._context.database.write() as session:
            duplicates = select(Study.id).filter_by(
                acquired=local_study.acquired, ignore_reason=None
            )
            duplicates = duplicates.where(
                Study.patient_id != local_study.patient_id, Study.id > local_study.id
            )
            # An archive also deletes old studies, so only a duplicate shows that this one was moved.
            if local_study.acquired and session.scalar(duplicates.limit(1)):
                reason = make_reason("moved_by_archive")
                withdraw_study(
                    session, self._context.config, session.get_one(Study, local_study.id), reason
                )
            elif local_study.id != self._study.id:
                missing_reason = make_reason("not_in_archive")
                self._excluded_priors[local_study.uid] = PriorStudy(
                    study_uid=local_study.uid,
                    acquired=local_study.acquired,
                    unusable=missing_reason,
                )

    def _reassign_study(self, local_study: Study, match: ArchivedStudy, archive: Archive) -> None:
        with self._context.database.write() as session:
            study = session.get_one(Study, local_study.id)
            patient = find_or_add_patient(
                session, self._context.config, match.patient, archive.name, False
            )
            record_audit(
                session,
                archive.name,
                audit_actions.STUDY_REASSIGNED,
                study,
                f"from patient {study.original_patient_id}",
            )
            move_study(session, self._context.config, study, patient)
        # Results copy the patient from the images, so a study with results is retrieved again.
        if local_study.origin != "prior":
            retriever = StudyRetriever(
                self._context, self._inbox, archive, local_study.uid, "prior"
            )
            local_series_uids = {header.series.series_uid for header in retriever.load_headers()}
            for series in (
                series
                for series in retriever.series
                if series.uid in local_series_uids and series.modality == "CT"
            ):
                retriever.retrieve_series(series)

    def _select_priors(self, earlier_studies: list[LocatedStudy]) -> list[LocatedStudy]:
        """Return the studies to retrieve, the most useful first, and exclude the others."""
        candidates = []
        for located in sorted(earlier_studies, key=lambda located: located[0].date or datetime.min):
            match = located[0]
            with self._context.database.read() as session:
                local_study = find_study_by_uid(session, match.uid)
            if not match.may_contain_ct:
                self._exclude_prior(match, make_reason("no_ct"))
            elif local_study is None and was_erased(self._context.file_store, match.uid):
                # The UID of an erased study must not return to the database.
                hashed_uid = f"2.25.{int(hash_uid(match.uid), 16)}"
                self._exclude_prior(replace(match, uid=hashed_uid), make_reason("erased"))
            elif local_study and local_study.has_no_lungs:
                self._exclude_prior(match, make_reason("no_lungs"))
            elif local_study and local_study.withdrawn:
                self._exclude_prior(match, make_reason("withdrawn"))
            elif local_study and local_study.ruled_purpose == "ignore":
                self._exclude_prior(match, make_reason("ignored_by_rule"))
            else:
                candidates.append(located)
        settings = self._context.config.priors
        selected_priors = select_priors(
            candidates,
            lambda located: infer_region_from_text(located[0].description),
            settings.limit,
            settings.unspecified_region_limit,
        )
        for located in candidates:
            if located not in selected_priors:
                self._exclude_prior(located[0], make_reason("beyond_limit"))
        return selected_priors

    def _retrieve_prior(self, archive: Archive, match: ArchivedStudy) -> Reason | None:
        """Retrieve `match`, and return the reason why it cannot be used, or None."""
        try:
            retriever = StudyRetriever(self._context, self._inbox, archive, match.uid, "prior")
            if retriever.series and not rank_chest_series(retriever.series):
                ct_series = [series for series in retriever.series if series.modality == "CT"]
                is_too_large = any(
                    (series.instance_count or 0) > limits.MAX_SERIES_SLICES for series in ct_series
                )
                return make_reason(
                    "too_many_images"
                    if is_too_large
                    else "too_few_images"
                    if ct_series
                    else "no_ct"
                )
            retriever.retrieve_images()
            retriever.retrieve_annotations()
        except PeerError as error:
            self._retrieval_errors.append(f"a prior was not retrieved: {error}")
            return make_reason("retrieval_failed", cause=str(error))
        with self._context.database.read() as session:
            retrieved_study = find_study_by_uid(session, match.uid)
            if retrieved_study is None or retrieved_study.last_image_at is None:
                self._retrieval_errors.append(f"{archive.name} sent none of a prior's images")
                return make_reason("nothing_sent")
            if retrieved_study.patient_id == self._study.patient_id:
                return None
            if any(
                get_patient_identity(retrieved_study.patient).has_same_id(identity)
                for identity in self._identities
            ):
                return make_reason("doubtful_patient", patient=retrieved_study.patient_id)
        return make_reason("other_patient_sent")
