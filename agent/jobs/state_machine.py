"""The states and events of each job type, the transitions between them, and the deadlines."""

from typing import Literal, get_args

from agent.db.models import JOB_STATES, Job, JobType, MaintenanceJobType
from agent.runtime import clock

_RequestEvent = Literal["requested", "remeasure", "rejudge", "hurried", "cancelled"]
_ProgressEvent = Literal[
    "completed", "measured", "findings_built", "rendered", "drawn", "continued"
]
_FailureEvent = Literal["postponed", "blocked", "failed", "abandoned"]
_DeliveryEvent = Literal[
    "held",
    "released",
    "superseded",
    "stored",
    "stored_uncommitted",
    "commitment_requested",
    "committed",
    "resent",
    "dropped",
]
JobEvent = Literal[_RequestEvent, _ProgressEvent, _FailureEvent, _DeliveryEvent]
# `remeasure`: images or annotations changed. `rejudge`: only events did, so measurements stay valid.
AnalysisChange = Literal["remeasure", "rejudge"]


def _build_stage_transitions(
    state: str, success_event: JobEvent, next_state: str
) -> dict[JobEvent, str]:
    """Return the transitions from `state`, which is one of the three stages of an analysis."""
    return {
        success_event: next_state,
        "remeasure": "measuring",
        "rejudge": "measuring" if state == "measuring" else "judging",
        **dict.fromkeys(("postponed", "blocked", "failed"), state),
        "abandoned": "failed",
        "cancelled": "idle",
    }


_LOOKUP_TRANSITIONS: dict[JobEvent, str] = {
    "requested": "queued",
    "completed": "idle",
    "failed": "retrying",
    "cancelled": "idle",
}
# The response to a store in progress is recorded even if the result was held or superseded meanwhile.
_STORED_TRANSITIONS: dict[JobEvent, str] = {"stored": "sent", "stored_uncommitted": "committing"}

# Success and cancellation delete the row, so no event leads to an inactive state.
_MAINTENANCE_TRANSITIONS: dict[JobEvent, str] = {
    "requested": "queued",
    "continued": "queued",
    "failed": "retrying",
}

# Job type -> state -> allowed event -> next state.
TRANSITIONS: dict[JobType, dict[str, dict[JobEvent, str]]] = {
    "lookup": {
        "idle": {"requested": "queued", "cancelled": "idle"},
        "queued": _LOOKUP_TRANSITIONS,
        "retrying": _LOOKUP_TRANSITIONS | {"hurried": "retrying"},
    },
    "analysis": {
        "idle": {"remeasure": "measuring", "rejudge": "judging", "cancelled": "idle"},
        "measuring": _build_stage_transitions("measuring", "measured", "judging"),
        "judging": _build_stage_transitions("judging", "findings_built", "rendering"),
        "rendering": _build_stage_transitions("rendering", "rendered", "idle"),
        "failed": {"remeasure": "measuring", "rejudge": "measuring", "cancelled": "idle"},
    },
    "history": {
        "idle": {"requested": "drawing"},
        "drawing": {"requested": "drawing", "drawn": "idle", "failed": "drawing"},
    },
    "delivery": {
        "held": {
            "released": "pending",
            "superseded": "superseded",
            "failed": "held",
            "dropped": "dropped",
            **_STORED_TRANSITIONS,
        },
        "pending": {
            **dict.fromkeys(("failed", "hurried", "postponed"), "pending"),
            "held": "held",
            "dropped": "dropped",
            "superseded": "superseded",
            **_STORED_TRANSITIONS,
        },
        "committing": {
            **dict.fromkeys(("commitment_requested", "hurried"), "committing"),
            "committed": "committed",
            "dropped": "sent",
            "failed": "pending",
        },
        "superseded": {"failed": "superseded", **_STORED_TRANSITIONS},
        "sent": {"resent": "pending"},
        "committed": {"resent": "pending"},
        "dropped": {"resent": "pending", "failed": "dropped", **_STORED_TRANSITIONS},
    },
    **{
        job_type: {
            "queued": _MAINTENANCE_TRANSITIONS,
            "retrying": _MAINTENANCE_TRANSITIONS | {"hurried": "retrying"},
        }
        for job_type in get_args(MaintenanceJobType)
    },
}

_HOUR_SECONDS = 3600
_DAY_SECONDS = 86_400
# How long a job may stay in a state before `status` reports it. The other states are inactive.
STATE_TIMEOUT_SECONDS = {
    **dict.fromkeys(
        ("queued", "measuring", "judging", "rendering", "drawing", "pending"), _HOUR_SECONDS
    ),
    **dict.fromkeys(("retrying", "committing"), _DAY_SECONDS),
    "held": 3 * _DAY_SECONDS,
}
# For backfill and for reprocessing old studies, which have the lowest priority.
BULK_TIMEOUT_SECONDS = 30 * _DAY_SECONDS


class IllegalTransitionError(Exception):
    """The job's state does not allow the event."""


def apply_job_event(
    job: Job, event: JobEvent, delay_seconds: float = 0, error: str = "", is_bulk: bool = False
) -> None:
    """Change the state of `job` by `event`, and make it due in `delay_seconds`.

    No other function changes a job's state. `error` replaces the job's last error, and `is_bulk`
    selects `BULK_TIMEOUT_SECONDS` for the deadline.
    """
    previous_state, now = job.state, clock.get_time()
    if (state := TRANSITIONS[job.kind][previous_state].get(event)) is None:
        raise IllegalTransitionError(
            f"event={event!r} is not allowed for a {job.kind} job in state={previous_state!r}; "
            f"allowed events: {', '.join(TRANSITIONS[job.kind][previous_state])}"
        )
    if event in ("failed", "abandoned"):
        job.attempts += 1
    elif event == "stored_uncommitted":
        # A delivery has succeeded only once it is committed, so its backoff and error remain.
        error = job.error
    elif event not in ("postponed", "blocked", "hurried", "commitment_requested"):
        job.attempts = 0
    job.state, job.version = state, job.version + 1
    job.error = job.error if event == "hurried" else error
    job.due_at = now + delay_seconds if state in STATE_TIMEOUT_SECONDS and state != "held" else None
    if state not in STATE_TIMEOUT_SECONDS:
        job.deadline = None
    elif event == "blocked":
        # The cause is in the node and not in the study, so `status` reports it immediately.
        job.deadline = min(job.deadline or now, now)
    else:
        timeout_seconds = BULK_TIMEOUT_SECONDS if is_bulk else STATE_TIMEOUT_SECONDS[state]
        deadline = now + delay_seconds + timeout_seconds
        # A repeated request or a retry does not extend the deadline.
        is_repeat = state == previous_state or (job.kind == "delivery" and job.attempts > 0)
        job.deadline = min(deadline, job.deadline or deadline) if is_repeat else deadline


def compute_retry_delay(failure_count: int, max_delay_seconds: float = _HOUR_SECONDS) -> float:
    """Return the exponential backoff in seconds before the retry that follows `failure_count` failures."""
    return float(min(2 ** min(failure_count, 20), max_delay_seconds))


def create_job(job_type: JobType, **columns: object) -> Job:
    """Return a job in the initial state of `job_type`, with the other `columns` as given."""
    initial_state = JOB_STATES[job_type][0]
    deadline = (
        clock.get_time() + STATE_TIMEOUT_SECONDS[initial_state]
        if initial_state in STATE_TIMEOUT_SECONDS
        else None
    )
    return Job(
        kind=job_type,
        state=initial_state,
        deadline=deadline,
        attempts=0,
        version=0,
        error="",
        **columns,
    )
