"""The invariants of a simulated site. Each check yields a `Violation` for each breach of one."""

import re
import zlib
from contextlib import contextmanager, suppress
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from sqlalchemy import delete, select

from agent.db.event_log import load_event_log
from agent.db.event_types import SignOff
from agent.db.models import Base, EventRecord, Patient, ReviewItem
from agent.db.patients import get_record_ids
from agent.db.studies import find_study_by_uid, load_findings
from agent.pipeline.analysis.request_builder import build_findings_request
from agent.pipeline.analysis.task_runner import run_task
from agent.pipeline.content_hash import compute_signature_digest
from agent.screening.follow_up.projection import update_follow_up_statuses
from tests.support.simulation.model import list_held_reports
from tests.support.simulation.pixels import describe_findings

DESTINATION_NAMES = ("VIEWER", "RIS")
DAY_SECONDS = 86_400
# Exponential backoff from one second makes this many attempts in an hour.
_BACKOFF_ATTEMPT_COUNT = 13
# After those, the shortest mean interval between attempts, by the point of the request.
_MIN_RETRY_INTERVAL_SECONDS = {
    "connect": 20,
    "worker_request": 20,
    "store_request": 300,
    "retrieval_request": 300,
}
_MIN_REPORTED_ATTEMPT_COUNT = 4
# The CT Image Storage UID, as the Media Storage SOP Class of a file.
_CT_FILE_MARKER = b"\x02\0\x02\0UI\x1a\x001.2.840.10008.5.1.4.1.1.2\0"


class Violation(NamedTuple):
    kind: str
    detail: str


def is_fault_alarm(alarm):
    """Return False for the alarms that a healthy node gives for people's own delays or its clock."""
    return alarm.kind not in ("delivery held", "clock", "silence", "deadline", "pause")


def get_patient_ids(session, study):
    """Return the Patient IDs of the study's patient and of the records merged with it."""
    record_ids = get_record_ids(session, study.patient_id)
    return session.scalars(select(Patient.external_id).where(Patient.id.in_(record_ids))).all()


def _get_signed_digests(session, study):
    events = load_event_log(session, study.patient_id).iter_events(SignOff)
    return {sign_off.findings_digest for event, sign_off in events if event.study_id == study.id}


def check_report_may_leave(site, model_study, report):
    """Under the hold, only a signed revision that is still right leaves the node."""
    with site.node.web_context.database.read() as session:
        if (study := find_study_by_uid(session, model_study.uid)) is None:
            return
        label = f"{report.description} of {report.accession}"
        if report.patient_id not in get_patient_ids(session, study):
            yield Violation("report sent under a former patient", label)
        elif site.is_held and report.signed_digest is None:
            yield Violation("unsigned report left under the hold", label)
        elif site.is_held and (
            report.signed_digest not in _get_signed_digests(session, study)
            or report.signed_digest != compute_signature_digest(load_findings(study))
        ):
            yield Violation("superseded report left under the hold", label)


def check_backoff(site, seconds):
    """No request is repeated more often in `seconds` than backoff allows."""
    for (point, name, _), count in site.request_counts.items():
        if interval_seconds := _MIN_RETRY_INTERVAL_SECONDS.get(point):
            # Each study has its own jobs, which share connections, workers and priors.
            job_count = 1 if point == "store_request" else max(1, len(site.studies))
            job_count *= 5 if point == "connect" else 1
            if count > job_count * (_BACKOFF_ATTEMPT_COUNT + seconds / interval_seconds):
                yield Violation(f"no backoff: {point}", f"{count} to {name} in {seconds} s")


def check_failures_are_reported(site, seconds):
    """A peer that fails for a day has an alarm, and an alarm stays on while its cause lasts."""
    if sum(before and not after for before, after in pairwise(site.alarm_samples)) > 1:
        yield Violation("alarm flickers", str(site.alarm_samples))
    failing_requests = [
        f"{point} to {name}"
        for (point, name, _), count in site.request_counts.items()
        if count >= _MIN_REPORTED_ATTEMPT_COUNT
        and point in ("store_request", "retrieval_request")
        and name in site.peer_faults
    ]
    is_overdue = failing_requests and seconds >= DAY_SECONDS
    if is_overdue and not any(map(is_fault_alarm, site.node.get_alarms())):
        yield Violation("failure without an alarm", failing_requests[0])


def _iter_acknowledged_studies(site, session):
    for model_study in site.studies:
        if model_study.acknowledged_step is not None:
            yield model_study, find_study_by_uid(session, model_study.uid)


def check_result_or_alarm(site, session, alarms):
    """Every acknowledged chest CT has a result, or an alarm that names it."""
    for model_study, study in _iter_acknowledged_studies(site, session):
        if model_study.is_rejected:
            continue
        if study is None:
            yield Violation("acknowledged study is lost", model_study.accession)
        elif not study.findings_built_at and not any(
            re.search(rf"\b{study.id}\b", alarm.text) for alarm in filter(is_fault_alarm, alarms)
        ):
            detail = f"{model_study.accession}: state={study.state}, origin={study.origin}"
            yield Violation("study has neither result nor alarm", detail)


def check_recovery(site, session, alarms):
    """After `retry`, only a study that is itself too large may fail, and no other alarm remains."""
    has_oversized_study = False
    for model_study in site.all_studies:
        study = find_study_by_uid(session, model_study.uid)
        if study and study.state == "failed":
            has_oversized_study |= model_study.is_oversized
            if not model_study.is_oversized:
                yield Violation("study stays failed", f"{model_study.accession}: {study.reason}")
    for alarm in filter(is_fault_alarm, alarms):
        if not (alarm.kind == "failed" and has_oversized_study):
            yield Violation(f"alarm outlasts the faults: {alarm.kind}", alarm.text)


def check_priors(site, session):
    """A result uses each prior that it can, names the others, and uses no other patient's."""
    for model_study, study in _iter_acknowledged_studies(site, session):
        if not (study and study.state != "failed" and (findings := load_findings(study))):
            continue
        if findings.refusal:
            if model_study.is_intact:
                yield Violation("intact study is refused", f"{study.accession}: {findings.refusal}")
            continue
        reasons = {prior.study_uid: prior.unusable for prior in findings.priors}
        codes = {reason.code for reason in (*reasons.values(), *findings.notes) if reason}
        if stale_codes := codes & {"retrieval_failed", "priors_unchecked", "prior_incomplete"}:
            yield Violation("result still reports an outage", f"{study.accession}: {stale_codes}")
            continue
        for model_prior in site.all_studies:
            prior = find_study_by_uid(session, model_prior.uid)
            is_used = reasons.get(model_prior.uid, "unlisted") is None
            label = f"{model_prior.accession} for {study.accession}"
            if is_used and (not prior or prior.patient_id != study.patient_id or prior.withdrawn):
                yield Violation("result uses a wrong prior", label)
            elif not is_used and site.is_usable_prior(model_prior, model_study):
                reason = reasons.get(model_prior.uid)
                yield Violation("usable prior is not used", f"{label}: {reason and reason.code}")


def check_destinations(site, session):
    """Each destination holds the current permitted revision, and nothing that is wrong."""
    for name in DESTINATION_NAMES:
        held_reports = list_held_reports(site.node.peers[name])
        for model_study, study in _iter_acknowledged_studies(site, session):
            if not (study and model_study.has_delivery_record):
                continue
            # An erasure deletes what a withdrawal under that patient would be made from.
            reports = [
                report
                for report in held_reports
                if report.accession == model_study.accession
                and report.patient_id not in site.erased_patient_ids
            ]
            for kind in _check_held_reports(site, session, model_study, study, reports):
                yield Violation(kind, f"{model_study.accession} at {name}: {reports[-1:]}")


def _check_held_reports(site, session, model_study, study, reports):
    patient_ids, findings = get_patient_ids(session, study), load_findings(study)
    if model_study.acknowledged_patient is model_study.patient and not (
        model_study.is_rejected or model_study.patient.id in patient_ids
    ):
        yield "study is filed under a former patient"
    if any(report.patient_id not in patient_ids for report in reports):
        yield "report under the wrong patient is not withdrawn"
    if study.state == "failed" or findings is None:
        return
    descriptions = [report.description for report in reports if report.is_report]
    is_current = descriptions[-1:] == [describe_findings(findings)]
    if model_study.is_rejected and not all(text.endswith("refused") for text in descriptions):
        yield "report of a rejected study is not withdrawn"
    elif findings.signature or not site.is_held:
        if not is_current and (descriptions or not findings.refusal):
            yield f"destination holds {'an outdated' if descriptions else 'no'} revision"
    elif {report.signed_digest for report in reports} - _get_signed_digests(session, study):
        yield "report with an undone signature is not withdrawn"


@contextmanager
def _open_discarded_transaction(context):
    """Yield a session whose changes are rolled back."""
    with suppress(InterruptedError), context.database.write(run_hooks=False) as session:
        yield session
        raise InterruptedError


def _read_worklist(session):
    session.flush()
    rows = session.execute(select(Patient.__table__).order_by(Patient.id)).mappings()
    values = {
        (row["id"], name): value
        for row in rows
        for name, value in row.items()
        if name != "status_expires_on"
    }
    items = session.execute(select(ReviewItem.study_id, ReviewItem.kind))
    return values | dict.fromkeys(map(tuple, items), "review item")


def _recompute_projections(site, session):
    """Yield each difference between what is stored and what the session's events give."""
    context, stored = site.node.web_context, _read_worklist(session)
    update_follow_up_statuses(session, session.scalars(select(Patient.id)).all(), context.config)
    recomputed = _read_worklist(session)
    for key in sorted(stored | recomputed):
        if stored.get(key) != recomputed.get(key):
            yield "worklist", f"{key}: stored {stored.get(key)}, recomputed {recomputed.get(key)}"
    for model_study, study in _iter_acknowledged_studies(site, session):
        if study and study.findings and study.state != "failed" and not study.withdrawn:
            findings = run_task("build_findings", build_findings_request(context, session, study))
            texts = describe_findings(load_findings(study)), describe_findings(findings)
            if texts[0] != texts[1]:
                yield (
                    "findings",
                    f"{model_study.accession}: stored {texts[0]}, recomputed {texts[1]}",
                )


def check_projections(site):
    """The worklist and the findings equal a recomputation, also without the events that were undone."""
    with _open_discarded_transaction(site.node.web_context) as session:
        if differences := list(_recompute_projections(site, session)):
            yield Violation(f"{differences[0][0]} and events disagree", differences[0][1])
            return
        query = select(EventRecord.reverted_event_id).where(EventRecord.reverted_event_id > 0)
        if reverted_ids := session.scalars(query).all():
            for column in (EventRecord.reverted_event_id, EventRecord.id):
                session.execute(delete(EventRecord).where(column.in_(reverted_ids)))
            for subject, detail in _recompute_projections(site, session):
                yield Violation(f"undo leaves a trace in the {subject}", detail)


def _iter_stored_bytes(site, session):
    """Yield each file of the data directory, and each table with its compressed values expanded."""
    for path in filter(Path.is_file, site.node.data_directory.rglob("*")):
        relative_path = path.relative_to(site.node.data_directory).as_posix()
        yield re.sub(r"\b[0-9a-f-]{2,}\b", "*", relative_path), path.read_bytes()
    for table in Base.metadata.sorted_tables:
        for row in session.connection().exec_driver_sql(f"SELECT * FROM {table.name}"):
            for value in row:
                with suppress(TypeError, zlib.error):
                    value = zlib.decompress(value)
                yield f"table {table.name}", str(value).encode()


def check_erasures(site, session):
    """An erased patient is in no byte of the data directory or the database."""
    patients = [p for p in site.erased_patients if p.is_erasure_complete and not p.may_return]
    texts = [text for p in patients for text in (p.id, p.name.split("^")[0])]
    pattern = re.compile("|".join(texts).encode(), re.IGNORECASE)
    contents = _iter_stored_bytes(site, session) if texts else ()
    if locations := sorted({name for name, content in contents if pattern.search(content)}):
        yield Violation("erased patient remains", ", ".join(locations))
    for model_study in site.erased_studies:
        directory = site.node.web_context.file_store.get_study_directory(model_study.uid)
        if directory.exists() or find_study_by_uid(session, model_study.uid):
            yield Violation("erased study remains", model_study.accession)


def check_purges(site, session):
    """A study that is recorded as purged has no image on disk."""
    for model_study in site.all_studies:
        study = find_study_by_uid(session, model_study.uid)
        directory = site.node.web_context.file_store.get_study_directory(model_study.uid)
        paths = directory.rglob("*.dcm") if study and study.purged_at else ()
        if any(_CT_FILE_MARKER in path.read_bytes() for path in paths):
            yield Violation("purged study keeps its images", model_study.accession)
