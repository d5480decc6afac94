"""Commands that monitor and control a node's jobs, whether or not it is running."""

from datetime import datetime, timedelta
from pathlib import Path
from typing import Annotated

import typer

from agent.cli.common import (
    DEFAULT_CONFIG,
    ConfigOption,
    DateOption,
    get_operator_name,
    open_context,
    print_table,
    to_printable,
)
from agent.runtime.pluralize import format_count
from cadcore.errors import InputError

app = typer.Typer()

StudiesArgument = Annotated[
    list[str] | None, typer.Argument(help="Database IDs or Study Instance UIDs.")
]
SendOption = Annotated[
    bool, typer.Option("--send", help="Send results also into studies over 14 days old.")
]


def _format_age(seconds: float | None) -> str | None:
    return None if seconds is None else f"{timedelta(seconds=seconds)} ago"


@app.command("status")
def print_status(
    config_path: ConfigOption = DEFAULT_CONFIG,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Print the node's status and its alarms. Exits with 1 if there is any alarm."""
    import json

    from agent.operations.status import read_status

    status = read_status(open_context(config_path, finish_imports=False))
    if as_json:
        typer.echo(json.dumps(status.as_json(), indent=2))
    else:
        outbox_count = sum(status.outbox.values())
        lines = [
            f"Studies: {', '.join(f'{count} {state}' for state, count in status.studies.items()) or 'none'}",
            f"Last study: {_format_age(status.seconds_since_last_study) or 'never'}",
            f"Waiting: {format_count(status.due, 'study')}, {format_count(outbox_count, 'result object')}, "
            f"{format_count(status.backfill, 'backfill task')}",
            *(
                f"Jobs of type {job_type}: {summary.pending} pending"
                + (
                    f", {summary.failing} with an error ({to_printable(summary.error)})"
                    if summary.failing
                    else ""
                )
                for job_type, summary in status.jobs.items()
            ),
            f"Last good backup: {_format_age(status.seconds_since_last_backup) or 'none'}",
            f"Disk: {status.free_gb} GB free",
            *map(to_printable, status.notes),
            *(f"Problem: {to_printable(problem)}" for problem in status.problems),
        ]
        typer.echo(
            "\n".join(
                lines if status.problems else [*lines, "The node is running, and nothing is wrong."]
            )
        )
    raise typer.Exit(int(bool(status.problems)))


@app.command("jobs")
def list_jobs(
    config_path: ConfigOption = DEFAULT_CONFIG,
    state: Annotated[str | None, typer.Option(help="Only this state, such as failed.")] = None,
    limit: Annotated[int, typer.Option(min=1)] = 50,
    accession: Annotated[
        str | None,
        typer.Option(
            help="Print this study's timeline and the state of its result. Also a UID, or #12."
        ),
    ] = None,
) -> None:
    """List the latest studies, their state and its reason, or give one study's timeline."""
    if accession:
        _print_timelines(config_path, accession)
        return
    from typing import get_args

    from sqlalchemy import select

    from agent.db.models import Study, StudyState

    if state and state.lower() not in get_args(StudyState):
        raise InputError(
            f"--state is {state!r}; it must be one of {', '.join(get_args(StudyState))}"
        )
    query = select(Study).order_by(Study.id.desc()).limit(limit)
    with (context := open_context(config_path)).database.read() as session:
        studies = session.scalars(query.filter_by(state=state.lower()) if state else query)
        print_table(
            ("Study", "Received", "From", "State", "Reason", "Study Instance UID"),
            [
                (
                    study.id,
                    f"{datetime.fromtimestamp(study.received_at, context.config.node.time_zone):%Y-%m-%d %H:%M}",
                    study.sender,
                    study.state,
                    study.reason,
                    study.uid,
                )
                for study in studies
            ],
        )


def _print_timelines(config_path: Path, study_key: str) -> None:
    from agent.operations.timeline import STUDY_NOT_FOUND_TEXT, find_timelines

    context = open_context(config_path)
    with context.database.read() as session:
        study_timelines = find_timelines(session, context.config, study_key)
    if not study_timelines:
        typer.echo(STUDY_NOT_FOUND_TEXT)
        raise typer.Exit(1)
    for timeline in study_timelines:
        typer.echo(to_printable(f"Study {timeline.study.id}: {timeline.answer}"))
        for timestamp, description in timeline.events:
            local_time = datetime.fromtimestamp(timestamp, context.config.node.time_zone)
            typer.echo(to_printable(f"  {local_time:%Y-%m-%d %H:%M:%S}  {description}"))


@app.command("quality")
def print_scanner_drift(
    config_path: ConfigOption = DEFAULT_CONFIG,
    months: Annotated[int, typer.Option(min=1, max=120)] = 12,
) -> None:
    """Show each scanner's screening CTs by month, and report any drift."""
    from agent.operations.drift_monitor import HEADINGS, compute_scanner_months

    context = open_context(config_path)
    with context.database.read() as session:
        rows = compute_scanner_months(session, context.config.get_today(), months)
    print_table((*HEADINGS, "Shifts"), [(*row.cells, "; ".join(row.shifts)) for row in rows])


@app.command("resend")
def resend_results(
    studies: Annotated[list[str], typer.Argument(help="Database IDs or Study Instance UIDs.")],
    config_path: ConfigOption = DEFAULT_CONFIG,
    to: Annotated[str | None, typer.Option(help="Only to this destination.")] = None,
) -> None:
    """Send each study's latest result again, as it is. One that is held for review still waits."""
    from agent.operations import deliveries

    count = deliveries.resend_results(open_context(config_path), studies, to, get_operator_name())
    typer.echo(f"Queued the results of {format_count(count, 'study')}.")


@app.command("redirect")
def redirect_results(
    old: str, new: str, studies: StudiesArgument = None, config_path: ConfigOption = DEFAULT_CONFIG
) -> None:
    """Move one destination's pending deliveries to another, with that destination's outputs."""
    from agent.operations import deliveries

    count = deliveries.drop_deliveries(
        open_context(config_path), old, studies or [], get_operator_name(), new
    )
    typer.echo(f"The results of {format_count(count, 'study')} now go to {new}.")


@app.command("drop")
def drop_results(
    destination: str, studies: StudiesArgument = None, config_path: ConfigOption = DEFAULT_CONFIG
) -> None:
    """Cancel the pending deliveries to a destination. `resend` queues them again."""
    from agent.operations import deliveries

    count = deliveries.drop_deliveries(
        open_context(config_path), destination, studies or [], get_operator_name()
    )
    typer.echo(f"Dropped the results of {format_count(count, 'study')} for {destination}.")


@app.command("retry")
def retry_studies(
    studies: StudiesArgument = None,
    config_path: ConfigOption = DEFAULT_CONFIG,
    cancel: Annotated[
        bool, typer.Option("--cancel", help="Stop asking the archives about these studies instead.")
    ] = False,
) -> None:
    """Retry failed studies, and make every delayed job due now."""
    from agent.operations import admin_commands

    if cancel:
        count = admin_commands.cancel_lookups(
            open_context(config_path), studies or [], get_operator_name()
        )
        typer.echo(f"Cancelled {format_count(count, 'lookup')}.")
        return
    count = admin_commands.retry_studies(
        open_context(config_path), studies or [], get_operator_name()
    )
    typer.echo(f"{format_count(count, 'study')} will be tried again, and delayed jobs are due now.")


@app.command("reprocess")
def reprocess_studies(
    studies: StudiesArgument = None,
    config_path: ConfigOption = DEFAULT_CONFIG,
    all_studies: Annotated[
        bool, typer.Option("--all", help="Every study, as after a change of model.")
    ] = False,
    send: SendOption = False,
) -> None:
    """Analyse again. A result is resent only if it changed, or a destination lacks it."""
    from agent.operations import admin_commands

    if bool(studies) == all_studies:
        raise InputError("name some studies, or give --all")
    count = admin_commands.reprocess_studies(
        open_context(config_path), studies or [], send, get_operator_name()
    )
    typer.echo(f"{format_count(count, 'study')} queued.")


@app.command("pause")
def pause_delivery(destination: str, config_path: ConfigOption = DEFAULT_CONFIG) -> None:
    """Keep a destination's results in the outbox."""
    from agent.operations import admin_commands

    admin_commands.set_paused(open_context(config_path), destination, True, get_operator_name())
    typer.echo(f"Delivery to {destination} is paused.")


@app.command("resume")
def resume_delivery(destination: str, config_path: ConfigOption = DEFAULT_CONFIG) -> None:
    """Deliver to a paused destination again."""
    from agent.operations import admin_commands

    admin_commands.set_paused(open_context(config_path), destination, False, get_operator_name())
    typer.echo(f"Delivery to {destination} is resumed.")


@app.command("backfill")
def run_backfill(
    config_path: ConfigOption = DEFAULT_CONFIG,
    since: DateOption = None,
    until: DateOption = None,
    patients: Annotated[Path | None, typer.Option(help="A table with a patient_id column.")] = None,
    send: SendOption = False,
    cancel: Annotated[bool, typer.Option("--cancel", help="Drop what is still queued.")] = False,
) -> None:
    """Queue old studies. The node fetches them in the backfill hours, after live studies."""
    from agent.operations import admin_commands

    context = open_context(config_path)
    if cancel:
        count = admin_commands.cancel_backfill(context, get_operator_name())
        typer.echo(f"Dropped {format_count(count, 'task')}.")
        return
    if (since is None) == (patients is None):
        raise InputError("give either --since (and perhaps --until) or --patients")
    days = (since.date(), until.date() if until else context.config.get_today()) if since else None
    count = admin_commands.queue_backfill(context, days, patients, send, get_operator_name())
    start, end = context.config.backfill.hours
    typer.echo(
        f"Queued {format_count(count, 'search')}. The node backfills from {start:%H:%M} to {end:%H:%M}."
    )
