"""Commands for what a node holds: backups, patients' records and the audit trail."""

from pathlib import Path
from typing import Annotated

import typer

from agent.cli.common import (
    DEFAULT_CONFIG,
    ConfigOption,
    DateOption,
    PatientArgument,
    get_operator_name,
    open_context,
)
from agent.runtime.pluralize import format_count
from cadcore.errors import InputError

app = typer.Typer()


@app.command("backup")
def run_backup(
    output_path: Annotated[
        Path | None,
        typer.Option("--out", help="A tar file to write, instead of the backup directory."),
    ] = None,
    config_path: ConfigOption = DEFAULT_CONFIG,
) -> None:
    """Back up the database and the file store, even while the node runs, and verify the backup."""
    from agent.operations.backup.schedule import run_manual_backup

    result = run_manual_backup(open_context(config_path), output_path, get_operator_name())
    typer.echo(f"Saved {format_count(result.study_count, 'study')} to {result.path}.")
    for path in result.kept_backups:
        typer.echo(f"Kept the expired backup {path}, since it holds more than the database.")


@app.command("restore")
def run_restore(
    file: Annotated[
        Path, typer.Argument(help="A tar file, or one backup of the backup directory.")
    ],
    config_path: ConfigOption = DEFAULT_CONFIG,
    erasures_from: Annotated[
        list[Path] | None,
        typer.Option(help="An old data directory whose erasures are applied too."),
    ] = None,
    without_erasure_key: Annotated[
        bool,
        typer.Option("--without-erasure-key", help="Skip the erasures whose key has been lost."),
    ] = False,
) -> None:
    """Verify a backup, and restore it into an empty data directory and database."""
    from agent.operations.backup import restore
    from agent.operations.status import try_lock_node

    context = open_context(config_path)
    if (lock := try_lock_node(context)) is None:
        raise InputError("stop the node before restoring")
    with lock:
        study_count, erasure_count = restore.restore_backup(
            context, file, erasures_from or (), get_operator_name(), without_erasure_key
        )
    message = f"Restored {format_count(study_count, 'study')}."
    if erasure_count:
        message += f" Applied {format_count(erasure_count, 'later erasure')}."
    typer.echo(message)


@app.command("merge")
def merge_records(
    duplicate: PatientArgument,
    into: PatientArgument,
    config_path: ConfigOption = DEFAULT_CONFIG,
    despite_differences: Annotated[
        bool,
        typer.Option(
            "--despite-differences", help="Merge although birth dates, sexes or names differ."
        ),
    ] = False,
) -> None:
    """Treat two records as one patient."""
    from agent.operations.admin_commands import merge_patients
    from agent.screening.patient_merge import MergeConflictError

    try:
        patient_id = merge_patients(
            open_context(config_path), duplicate, into, get_operator_name(), despite_differences
        )
    except MergeConflictError as error:
        raise MergeConflictError(
            f"{error}. If they are one patient, add --despite-differences"
        ) from None
    typer.echo(f"Merged. `perinode unmerge '#{patient_id}'` undoes it.")


@app.command("unmerge")
def unmerge_records(duplicate: PatientArgument, config_path: ConfigOption = DEFAULT_CONFIG) -> None:
    """Undo a merge."""
    from agent.operations import admin_commands

    admin_commands.unmerge_patient(open_context(config_path), duplicate, get_operator_name())
    typer.echo("The records are separate again, and both are being reanalysed.")


@app.command("erase")
def erase_records(
    patient: Annotated[
        str | None, typer.Argument(help="A Patient ID, or a database ID such as #12.")
    ] = None,
    config_path: ConfigOption = DEFAULT_CONFIG,
    study: Annotated[
        str | None, typer.Option(help="Only this study, by database ID or Study Instance UID.")
    ] = None,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask.")] = False,
) -> None:
    """Remove a patient's images, findings and records permanently, or those of one study."""
    from agent.db.patients import find_patient
    from agent.db.studies import find_study
    from agent.operations.erasure import job as erasure

    if bool(patient) == bool(study):
        raise InputError("name a patient, or give --study")
    context, actor = open_context(config_path), get_operator_name()

    def confirm_erasure(description: str) -> None:
        if not yes:
            typer.confirm(f"Erase {description} permanently?", abort=True)

    if study:
        with context.database.read() as session:
            study_record = find_study(session, study)
        confirm_erasure(f"study {study_record.id}")
        erasure.erase_study(context, study_record, actor)
        typer.echo("Erased 1 study.")
    elif identities := erasure.find_unregistered_identities(context, patient or ""):
        confirm_erasure("the misfiled data with that Patient ID, which has no patient record,")
        erasure.erase_identities(context, identities, actor)
        typer.echo("Erased the misfiled data with that Patient ID.")
    else:
        with context.database.read() as session:
            patient_record = find_patient(session, patient or "")
        confirm_erasure(f"patient #{patient_record.id}, and any record merged with it,")
        study_count = erasure.erase_patient(context, patient_record, actor)
        typer.echo(f"Erased {format_count(study_count, 'study')}.")
    if erasure.has_pending_erasure(context):
        typer.echo(
            "An erasure is not complete yet. If a result was sent under the wrong patient, the node "
            "deletes it once it is withdrawn from every destination. See `perinode status`."
        )


@app.command("audit")
def print_audit_trail(
    config_path: ConfigOption = DEFAULT_CONFIG,
    patient: Annotated[
        str | None, typer.Option(help="Only this Patient ID or database ID.")
    ] = None,
    user: Annotated[str, typer.Option(help="Only what this user or peer did.")] = "",
    action: Annotated[str, typer.Option(help="Only this action.")] = "",
    since: DateOption = None,
    until: DateOption = None,
) -> None:
    """Print as CSV who sent, fetched, viewed and exported what."""
    import sys

    from agent.screening.exports.audit_trail import AuditFilter, iter_audit_rows, resolve_patient_id
    from agent.tabular.writer import iter_csv_chunks

    context = open_context(config_path)
    with context.database.read() as session:
        patient_id = resolve_patient_id(session, patient) if patient else None
    audit_filter = AuditFilter(
        patient_id, user, action, since and since.date(), until and until.date()
    )
    sys.stdout.writelines(iter_csv_chunks(iter_audit_rows(context, audit_filter)))
