"""The checks that raise alarms for late, failing or orphaned work. No alarm names a patient."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from sqlalchemy import case, func, select
from sqlalchemy.orm import Session

from agent.config import Config
from agent.db import audit_actions
from agent.db.models import AuditRecord, Job, PeerState, Study
from agent.network.peers import build_destinations
from agent.operations.deliveries import IS_PENDING_DELIVERY
from agent.runtime import clock
from agent.runtime.clock import format_duration
from agent.runtime.heartbeats import read_heartbeats
from agent.runtime.pluralize import format_count

MAX_LISTED_ITEMS = 10
_DAY_SECONDS = 86_400
_WEEK_SECONDS = 7 * _DAY_SECONDS
_FAILING_SECONDS = 5
# With exponential backoff, this many attempts span about a quarter of a minute. A backfill, a
# backup or an erasure alarms at its first failure.
_FAILING_ATTEMPT_COUNT = 5
_MAX_PAUSE_SECONDS = _DAY_SECONDS
_MAX_BACKUP_AGE_SECONDS = 1.5 * _DAY_SECONDS
_MAX_CLOCK_ERROR_SECONDS = 3600
_CERTIFICATE_WARNING_SECONDS = 30 * _DAY_SECONDS
# Inactivity is unusual if the same hours had this many studies in each of the baseline weeks.
_MIN_BASELINE_STUDIES = 5
_BASELINE_WEEKS = 3
_CHECK_PEER_REMEDY = "Test it with `perinode check`"
# By job state, or else by job type.
_REMEDIES = {
    "held": "A radiologist must sign it in the reading queue",
    "lookup": "Test the archive with `perinode check`, or give up with `perinode retry --cancel`",
    "analysis": "See `perinode jobs` and the log",
    "history": "See the log",
    "delivery": "Test the destination with `perinode check`, or `perinode drop` the result",
    "backfill": "Test the archive, and use `perinode retry` or `perinode backfill --cancel`",
    "backup": "Run `perinode backup` to see why",
    **dict.fromkeys(("import", "purge", "erasure"), "Mend the cause, and use `perinode retry`"),
}


@dataclass(frozen=True)
class Alarm:
    """A problem, its remedy and its age in `seconds`.

    The field names are keys of `status --json`, and `kind`, `subject` and `remedy` are metric labels.
    """

    kind: str
    # Such as a study's database ID, a task's name or a peer's name.
    subject: str
    text: str
    remedy: str
    seconds: float = 0

    def __str__(self) -> str:
        return f"{self.text}. {self.remedy}."


def check_heartbeats(data_directory: Path) -> Iterator[Alarm]:
    """Yield an alarm for each failing or stalled task, and for a recent clock jump."""
    if not (heartbeats := read_heartbeats(data_directory)):
        yield Alarm("loop", "all", "The node writes no heartbeat", "Check its disk, and restart it")
    for heartbeat in heartbeats:
        stalled_seconds = heartbeat.seconds_since_progress
        duration = format_duration(stalled_seconds)
        activity_text = f", on {heartbeat.activity}" if heartbeat.activity else ""
        if heartbeat.name == "time":
            if heartbeat.activity:
                yield Alarm(
                    "clock",
                    "clock",
                    f"The clock jumped {heartbeat.activity}",
                    "Check the machine's time",
                )
        elif heartbeat.error and stalled_seconds > _FAILING_SECONDS:
            text = f"The task '{heartbeat.name}' has not worked for {duration} ({heartbeat.error})"
            yield Alarm(
                "loop", heartbeat.name, text, "Mend that, and it goes on by itself", stalled_seconds
            )
        elif stalled_seconds > heartbeat.timeout_seconds:
            text = f"The task '{heartbeat.name}' has made no progress for {duration}{activity_text}"
            yield Alarm(
                "loop",
                heartbeat.name,
                text,
                "See the log, and restart the node if it lasts",
                stalled_seconds,
            )


def check_certificates(config: Config) -> Iterator[Alarm]:
    """Yield an alarm for each configured certificate that is unreadable or near its expiry."""
    paths_by_key = {
        f"{section}.{key}": path
        for section, settings in (
            ("node.tls", config.node.tls),
            ("web", config.web),
            ("analysis.scheduler_tls", config.analysis.scheduler_tls),
        )
        for key in ("certificate", "authority")
        if (path := getattr(settings, key, None))
    }
    for name, path in paths_by_key.items():
        from cryptography import x509

        try:
            expiry_times = [
                certificate.not_valid_after_utc
                for certificate in x509.load_pem_x509_certificates(path.read_bytes())
            ]
        except (OSError, ValueError):
            yield Alarm(
                "certificate",
                name,
                f"The file of {name} cannot be read",
                "Mend it before the next start",
            )
            continue
        # Every certificate of a chain must be valid, but only one CA of a bundle.
        expiry_time = max(expiry_times) if name.endswith("authority") else min(expiry_times)
        if (
            remaining_seconds := expiry_time.timestamp() - clock.get_time()
        ) < _CERTIFICATE_WARNING_SECONDS:
            verb = "expires" if remaining_seconds > 0 else "expired"
            text = f"The certificate of {name} {verb} on {expiry_time:%Y-%m-%d}"
            yield Alarm(
                "certificate",
                name,
                text,
                "Renew it, and restart the node",
                _CERTIFICATE_WARNING_SECONDS - remaining_seconds,
            )


def get_last_backup_time(session: Session) -> float | None:
    """Return the time of the latest verified backup in seconds since the epoch, or None."""
    return session.scalar(
        select(AuditRecord.at)
        .filter_by(action=audit_actions.BACKUP_VERIFIED)
        .order_by(AuditRecord.id.desc())
        .limit(1)
    )


def check_database(
    session: Session, config: Config, last_study_at: float | None
) -> Iterator[Alarm]:
    """Yield the alarms that the database shows. `last_study_at` is the last live study's arrival."""
    yield from check_orphaned_jobs(session, config)
    yield from _check_peer_states(session, config)
    yield from _check_jobs(session)
    now = clock.get_time()
    if last_study_at and _is_unusual_inactivity(session, last_study_at):
        text = f"No study has arrived for {format_duration(now - last_study_at)}, which is longer than usual"
        yield Alarm(
            "silence", "studies", text, "Check that the PACS still forwards", now - last_study_at
        )
    if config.backup and (backup_time := get_last_backup_time(session)):
        age_seconds = now - backup_time
        # One that is dated in the future was made while the clock was wrong, so its age is unknown.
        if age_seconds > _MAX_BACKUP_AGE_SECONDS or age_seconds < -_MAX_CLOCK_ERROR_SECONDS:
            age = (
                f"{format_duration(age_seconds)} old" if age_seconds > 0 else "dated in the future"
            )
            text = f"The last good backup is {age}"
            yield Alarm("backup", "backup", text, _REMEDIES["backup"], max(age_seconds, 0))


def check_orphaned_jobs(session: Session, config: Config) -> Iterator[Alarm]:
    """Yield alarms for queued jobs that can never run with `config`."""
    study_count = func.count(Job.study_id.distinct())
    destination_names = [destination.name for destination in build_destinations(config)]
    orphaned = select(Job.destination, study_count).where(
        IS_PENDING_DELIVERY, Job.destination.not_in(destination_names)
    )
    for name, count in session.execute(orphaned.group_by(Job.destination)):
        text = f"Results of {format_count(count, 'study')} wait for {name}, which is no longer a destination"
        yield Alarm("stranded", str(name), text, "Use `perinode redirect` or `perinode drop`")
    held_query = (
        select(Job.study_id)
        .where(IS_PENDING_DELIVERY, Job.state == "held", Job.destination.in_(destination_names))
        .distinct()
    )
    if not config.analysis.hold_for_review and (
        study_ids := session.scalars(held_query.limit(MAX_LISTED_ITEMS)).all()
    ):
        text = f"The hold for review is off, but results are still held: study {', '.join(map(str, study_ids))}"
        yield Alarm("stranded", "held", text, "Have them signed, or use `perinode resend`")
    backfill_query = select(Job.id).filter_by(kind="backfill").limit(1)
    if not config.get_peers("archive") and session.scalar(backfill_query):
        yield Alarm(
            "stranded",
            "backfill",
            "A backfill waits, and there is no archive",
            "Use `perinode backfill --cancel`",
        )


def _check_peer_states(session: Session, config: Config) -> Iterator[Alarm]:
    archives = {peer.ae_title for peer in config.get_peers("archive")}
    destination_names = [destination.name for destination in build_destinations(config)]
    is_scheduled = (
        IS_PENDING_DELIVERY & Job.due_at.is_not(None) & Job.destination.in_(destination_names)
    )
    awaited_destinations = set(
        session.scalars(select(Job.destination).where(is_scheduled).distinct())
    )
    for peer in session.scalars(select(PeerState)):
        name, paused_seconds = (
            peer.ae_title,
            clock.get_time() - (peer.paused_at or clock.get_time()),
        )
        if peer.paused and paused_seconds > _MAX_PAUSE_SECONDS and name in destination_names:
            text = f"Delivery to {name} has been paused for {format_duration(paused_seconds)}"
            yield Alarm("pause", name, text, "Use `perinode resume`", paused_seconds)
        if peer.store_error and name in awaited_destinations:
            yield Alarm(
                "destination",
                name,
                f"Results cannot be delivered: {peer.store_error}",
                _CHECK_PEER_REMEDY,
            )
        if peer.query_error and name in archives:
            yield Alarm(
                "archive",
                name,
                f"The archive cannot be queried: {peer.query_error}",
                _CHECK_PEER_REMEDY,
            )
    refusals = select(Job.destination, func.max(Job.error)).where(is_scheduled, Job.error != "")
    for destination_name, error in session.execute(refusals.group_by(Job.destination)):
        yield Alarm(
            "refusal",
            str(destination_name),
            f"Results are refused: {error}",
            "Mend that at the peer, or use `perinode drop`",
        )


def _check_jobs(session: Session) -> Iterator[Alarm]:
    """Yield an alarm for each study and job type that is overdue or keeps failing, oldest first.

    The maintenance jobs of one type share an alarm. Failing deliveries have their destination's.
    """
    now, deadline = clock.get_time(), func.min(Job.deadline)
    is_urgent = Job.kind.in_(("backfill", "backup", "erasure"))
    min_attempt_count = case((is_urgent, 1), else_=_FAILING_ATTEMPT_COUNT)
    is_failing = (
        Job.due_at.is_not(None) & (Job.attempts >= min_attempt_count) & (Job.kind != "delivery")
    )
    query = (
        select(Job.study_id, Job.kind, Job.state, func.max(Job.error), deadline)
        .where((Job.deadline <= now) | is_failing)
        .group_by(Job.study_id, Job.kind, Job.state)
        .order_by(Job.study_id.is_not(None), deadline)
    )
    rows = session.execute(query.limit(MAX_LISTED_ITEMS + 1)).all()
    for study_id, kind, state, error, earliest_deadline in rows[:MAX_LISTED_ITEMS]:
        overdue_seconds = now - (earliest_deadline or now)
        lateness = f"{format_duration(max(overdue_seconds, 0))} past its deadline"
        if study_id is None:
            problem = f"is {lateness}" if overdue_seconds > 0 else "is failing"
            text = f"The {kind} job {problem}"
        elif overdue_seconds >= 0:
            text = f"Study {study_id} is {lateness}: its {kind} is still {state}"
        else:
            text = f"The {kind} of study {study_id} is failing"
        yield Alarm(
            f"{kind} {state}" if study_id else kind,
            f"study {study_id}" if study_id else f"{state} jobs",
            f"{text} ({error})" if error else text,
            _REMEDIES.get(state, _REMEDIES[kind]),
            max(overdue_seconds, 0),
        )
    if len(rows) > MAX_LISTED_ITEMS:
        yield Alarm("deadline", "more", "More studies are past their deadlines", "Begin with these")


def _is_unusual_inactivity(session: Session, last_study_at: float) -> bool:
    """Compare with the same hours of earlier weeks, so that nights and weekends raise no alarm."""
    idle_seconds = min(clock.get_time() - last_study_at, _WEEK_SECONDS)
    live_count = select(func.count()).select_from(Study).filter_by(origin="live")
    starts = (last_study_at - weeks * _WEEK_SECONDS for weeks in range(1, _BASELINE_WEEKS + 1))
    return idle_seconds > 3600 and all(
        (
            session.scalar(
                live_count.where(Study.received_at.between(start + 1, start + idle_seconds))
            )
            or 0
        )
        >= _MIN_BASELINE_STUDIES
        for start in starts
    )
