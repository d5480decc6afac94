"""The node's workload and alarms, without any patient's name or ID."""

from dataclasses import asdict, dataclass, field
from typing import IO, Any

from sqlalchemy import func, select
from sqlalchemy.exc import SQLAlchemyError
from sqlalchemy.orm import Session

from agent.context import AppContext
from agent.db.drivers.errors import describe_database_error
from agent.db.models import Job, PeerState, ReviewItem, Study
from agent.operations import alarms
from agent.operations.alarms import MAX_LISTED_ITEMS, Alarm
from agent.operations.data_checks import check_stored_data
from agent.operations.drift_monitor import get_drift_warnings
from agent.runtime import clock
from agent.runtime.atomic_files import try_lock_file
from agent.runtime.pluralize import format_count
from agent.screening.hl7_handlers.dispatcher import count_pending_messages

_MAX_INBOX_AGE_SECONDS = 5


@dataclass(frozen=True)
class JobSummary:
    """The unfinished jobs of one type. `error` is the last error of one of the `failing` ones."""

    pending: int
    failing: int
    error: str


@dataclass
class NodeStatus:
    """A snapshot of the node. The field names are the keys of `status --json` and of `/health`."""

    running: bool
    free_gb: float
    inbox: int
    studies: dict[str, int] = field(default_factory=dict)
    due: int = 0
    outbox: dict[str, int] = field(default_factory=dict)
    backfill: int = 0
    # By job type, where there is any.
    jobs: dict[str, JobSummary] = field(default_factory=dict)
    seconds_since_last_study: float | None = None
    seconds_since_last_backup: float | None = None
    quality_shifts: int = 0
    notes: list[str] = field(default_factory=list)
    alarms: list[Alarm] = field(default_factory=list)

    @property
    def problems(self) -> list[str]:
        """Each alarm as text, with its remedy."""
        return list(map(str, self.alarms))

    def as_json(self) -> dict[str, Any]:
        """Return the fields and `problems` as JSON-compatible values."""
        return asdict(self) | {"problems": self.problems}


def try_lock_node(context: AppContext) -> IO[str] | None:
    """Take the data directory's exclusive lock, or return None if a node holds it."""
    return try_lock_file(context.file_store.root / "node.lock")


def read_status(context: AppContext) -> NodeStatus:
    """Collect the status from any process. An unavailable database gives an alarm, not an error."""
    if lock := try_lock_node(context):
        lock.close()
    inbox = sorted(path.name for path in context.file_store.inbox.glob("[0-9]*-*.dcm"))
    status = NodeStatus(
        lock is None, round(context.file_store.get_free_bytes() / 1e9, 1), len(inbox)
    )
    active_alarms = status.alarms
    if not status.running:
        active_alarms.append(Alarm("node", "node", "The node is not running", "Start it"))
    else:
        active_alarms += alarms.check_heartbeats(context.file_store.root)
        if (
            inbox
            and (inbox_age_seconds := clock.get_time() - int(inbox[0].split("-")[0]) / 1e9)
            > _MAX_INBOX_AGE_SECONDS
        ):
            duration = clock.format_duration(inbox_age_seconds)
            text = f"{format_count(len(inbox), 'object')} not in the database after {duration}"
            active_alarms.append(
                Alarm(
                    "inbox",
                    "inbox",
                    text,
                    "The database may be locked; end what holds it",
                    inbox_age_seconds,
                )
            )
    if context.is_low_on_disk:
        text = f"The disk has {status.free_gb} GB free, so new images are refused"
        active_alarms.append(
            Alarm("disk", "disk", text, "Free some space, or lower storage.keep_days")
        )
    if quarantined_count := len(list(context.file_store.quarantine.glob("*"))):
        text = f"{format_count(quarantined_count, 'file')} could not be read; see {context.file_store.quarantine}"
        active_alarms.append(
            Alarm(
                "unreadable",
                "files",
                text,
                "The log says why; use `perinode retry`, or remove them",
            )
        )
    active_alarms += alarms.check_certificates(context.config)
    if context.config.node.silent:
        status.notes.append("Silent mode: results are kept but not sent.")
    try:
        with context.database.read() as session:
            _read_database_status(context, session, status)
    except SQLAlchemyError as error:
        description = describe_database_error(error)
        text = description[0].upper() + description[1:]
        active_alarms.append(Alarm("ledger", "ledger", text, "Check the database and its disk"))
    return status


def _read_database_status(context: AppContext, session: Session, status: NodeStatus) -> None:
    count, now = func.count(), clock.get_time()
    status.studies = dict(session.execute(select(Study.state, count).group_by(Study.state)).all())
    status.due = (
        session.scalar(select(count).where(Job.kind == "analysis", Job.due_at.is_not(None))) or 0
    )
    status.backfill = session.scalar(select(count).where(Job.kind == "backfill")) or 0
    job_query = select(Job.kind, count, count.filter(Job.error != ""), func.max(Job.error))
    status.jobs = {
        job_type: JobSummary(pending_count, failing_count, error)
        for job_type, pending_count, failing_count, error in session.execute(
            job_query.where(Job.due_at.is_not(None)).group_by(Job.kind).order_by(Job.kind)
        )
    }
    outbox_query = select(Job.destination, count).where(
        Job.kind == "delivery", Job.due_at.is_not(None)
    )
    status.outbox = {
        str(name): job_count
        for name, job_count in session.execute(outbox_query.group_by(Job.destination))
    }
    arrival_query = (
        select(Study.received_at).filter_by(origin="live").order_by(Study.received_at.desc())
    )
    if (last_study_at := session.scalar(arrival_query.limit(1))) is not None:
        status.seconds_since_last_study = round(now - last_study_at)
    if (last_backup_at := alarms.get_last_backup_time(session)) is not None:
        status.seconds_since_last_backup = round(now - last_backup_at)
    status.alarms += alarms.check_database(session, context.config, last_study_at)
    status.alarms += check_stored_data(context, session)
    if failed_count := status.studies.get("failed"):
        failed_ids = session.scalars(
            select(Study.id).filter_by(state="failed").limit(MAX_LISTED_ITEMS)
        )
        text = f"{format_count(failed_count, 'study')} failed: {', '.join(map(str, failed_ids))}"
        status.alarms.append(
            Alarm("failed", "studies", text, "See `perinode jobs`, and use `perinode retry`")
        )
    paused_query = select(PeerState.ae_title).filter_by(paused=True)
    status.notes += [f"Delivery to {name} is paused." for name in session.scalars(paused_query)]
    mixed_patient_query = (
        select(ReviewItem.study_id).filter_by(kind="other_patient").order_by(ReviewItem.id.desc())
    )
    status.notes += [
        f"Study {study_id} holds objects of another patient; correct it in the PACS."
        for study_id in session.scalars(mixed_patient_query.limit(MAX_LISTED_ITEMS))
    ]
    missing_ct_query = select(Study.id).filter_by(state="waiting", last_image_at=None)
    missing_ct_query = missing_ct_query.where(
        Study.received_at.between(now - 7 * 86_400, now - 3600)
    )
    status.notes += [
        f"Study {study_id} has an annotation, and its CT has not arrived; send the CT."
        for study_id in session.scalars(missing_ct_query.limit(MAX_LISTED_ITEMS))
    ]
    if pending_message_count := count_pending_messages(session):
        status.notes.append(
            f"For a person to look at, on the worklist: {format_count(pending_message_count, 'HL7 message')}."
        )
    shifts = get_drift_warnings(session, context.config.get_today())
    status.quality_shifts, status.notes = len(shifts), [*status.notes, *shifts[:MAX_LISTED_ITEMS]]
