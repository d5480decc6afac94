"""The coordinator's reports, exports and imports, from the shell."""

from datetime import datetime
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from agent.cli.common import (
    DEFAULT_CONFIG,
    ConfigOption,
    DateOption,
    OutputDirectoryOption,
    PatientArgument,
    get_operator_name,
    open_context,
    to_printable,
)
from agent.runtime.pluralize import format_count
from cadcore.errors import InputError

app = typer.Typer()


class RowUnitChoice(StrEnum):
    """The values of --by."""

    examinations = "examinations"
    nodules = "nodules"
    patients = "patients"
    outcomes = "outcomes"


class DateOrderChoice(StrEnum):
    """The values of --dates."""

    dmy = "dmy"
    mdy = "mdy"


def _validate_suffix(output_path: Path, *allowed: str) -> str:
    if output_path.suffix.lower() not in allowed:
        raise InputError(
            f"--out has the suffix {output_path.suffix!r}; it must end in {' or '.join(allowed)}"
        )
    return output_path.suffix.lower()


@app.command("report")
def write_patient_report(
    patient: PatientArgument,
    output_path: Annotated[Path, typer.Option("--out", help="A .pdf or .json file.")],
    fhir: Annotated[
        bool, typer.Option("--fhir", help="The latest study as a FHIR bundle.")
    ] = False,
    config_path: ConfigOption = DEFAULT_CONFIG,
) -> None:
    """Write one patient's history."""
    import json

    from agent.db.audit import record_audit
    from agent.db.patients import find_patient, resolve_merged_patient
    from agent.screening.exports import released
    from agent.screening.history import create_patch_reader
    from agent.web.api.history_document import build_history_json

    suffix = _validate_suffix(output_path, *((".json",) if fhir else (".pdf", ".json")))
    context = open_context(config_path)
    with context.database.write() as session:
        record = resolve_merged_patient(session, find_patient(session, patient))
        history = released.load_released_history(session, context.config, record)
        analysed = [study for study, _ in history.studies if study.findings]
        if fhir and not analysed:
            raise InputError("the patient has no analysed study")
        document = (
            released.build_released_bundle(session, context.config, analysed[-1])
            if fhir
            else build_history_json(history)
        )
        pixels = create_patch_reader(
            session, context.file_store, [study.uid for study, _ in history.studies]
        )
        record_audit(session, get_operator_name(), "exported history", history.patient.id)
    if suffix == ".pdf":
        from agent.screening.exports.pdf import render_history_pdf

        output_path.write_bytes(render_history_pdf(history, pixels, context.config.get_today()))
    else:
        output_path.write_text(json.dumps(document, indent=2) + "\n")
    typer.echo(f"Wrote {output_path}.")


@app.command("export")
def export_registry(
    output_path: Annotated[Path, typer.Option("--out", help="A .csv or .xlsx file.")],
    row_unit: Annotated[
        RowUnitChoice, typer.Option("--by", help="What each row describes.")
    ] = RowUnitChoice.examinations,
    since: DateOption = None,
    until: DateOption = None,
    config_path: ConfigOption = DEFAULT_CONFIG,
) -> None:
    """Write the registry's table."""
    from agent.screening.exports.registry import stream_export

    suffix, context = _validate_suffix(output_path, ".csv", ".xlsx"), open_context(config_path)
    start_date, end_date = (datetime.date(day) if day else None for day in (since, until))
    with output_path.open("wb") as file:
        file.writelines(
            stream_export(
                context, row_unit.value, suffix[1:], start_date, end_date, get_operator_name()
            )
        )
    typer.echo(f"Wrote {output_path}.")


@app.command("import")
def import_table(
    kind: Annotated[
        str, typer.Argument(help="roster, risk-factors, final-categories, outcomes or events.")
    ],
    table: Annotated[Path, typer.Argument(help="A CSV or Excel file.")],
    preview: Annotated[bool, typer.Option("--preview", help="Check, and change nothing.")] = False,
    dates: Annotated[
        DateOrderChoice | None, typer.Option(help="How to read a date such as 01/02/2026.")
    ] = None,
    sheet: Annotated[str | None, typer.Option(help="The workbook's sheet to read.")] = None,
    column: Annotated[
        list[str] | None, typer.Option(help="What a heading means, as in 'Case no=patient_id'.")
    ] = None,
    confirm: Annotated[
        list[int] | None,
        typer.Option(help="A line that may overrule a radiologist or change a patient."),
    ] = None,
    config_path: ConfigOption = DEFAULT_CONFIG,
) -> None:
    """Record events about patients from a table: all of its rows, or none."""
    from agent.screening.imports.importer import import_rows, read_import
    from agent.screening.imports.row_parser import IMPORT_SCHEMAS
    from agent.tabular.reader import ReadOptions

    if kind not in IMPORT_SCHEMAS:
        raise InputError(f"KIND is {kind!r}; it must be one of {', '.join(IMPORT_SCHEMAS)}")
    columns = {
        heading: name for heading, _, name in (mapping.rpartition("=") for mapping in column or ())
    }
    worksheet = read_import(
        table.read_bytes(), kind, ReadOptions(dates.value if dates else None, sheet, columns)
    )
    if worksheet.other_sheets:
        typer.echo(
            to_printable(f"Read {worksheet.name}, and not {', '.join(worksheet.other_sheets)}."),
            err=True,
        )
    result = import_rows(
        open_context(config_path),
        kind,
        worksheet.rows,
        get_operator_name(),
        preview,
        "",
        confirm or (),
        True,
    )
    for line in (*result.remarks, *result.problems):
        typer.echo(to_printable(line), err=True)
    if result.problems:
        hint = "; give --dates dmy or --dates mdy" if result.ambiguous_dates else ""
        if result.unconfirmed:
            hint += "; give --confirm with each line that is right"
        raise InputError(
            f"nothing was imported, for a problem in {format_count(len(result.problems), 'row')}{hint}"
        )
    unchanged_count = result.row_count - len(result.changing_plans)
    typer.echo(
        f"{format_count(result.row_count, 'row')} {'would be imported' if preview else 'imported'}."
        + (f" Of these, {unchanged_count:,} changed nothing." if unchanged_count else "")
        + (f" This is import {result.import_id}." if result.import_id else "")
    )
    if not preview:
        return
    for plan in result.changing_plans:
        for field, old, new in plan.changes:
            typer.echo(
                to_printable(
                    f"Line {plan.line}, {plan.patient}: {field}: {old and f'{old} -> '}{new}"
                )
            )


@app.command("undo-import")
def revert_import(
    import_id: Annotated[
        int, typer.Argument(metavar="NUMBER", min=1, max=2**31 - 1, help="As `import` printed it.")
    ],
    reason: Annotated[str, typer.Option(help="Why it is reverted.")],
    config_path: ConfigOption = DEFAULT_CONFIG,
) -> None:
    """Revert every event of an import."""
    from agent.screening.imports import importer

    count = importer.undo_import(open_context(config_path), import_id, get_operator_name(), reason)
    typer.echo(f"Reverted {format_count(count, 'event')}.")


@app.command("letter-templates")
def copy_letter_templates(output_directory: OutputDirectoryOption) -> None:
    """Write the letters' templates into a directory, to be edited. It replaces none that are there."""
    from agent.screening.exports.letters import TEMPLATE_DIRECTORY

    output_directory.mkdir(parents=True, exist_ok=True)
    for template in TEMPLATE_DIRECTORY.glob("*.txt"):
        if not (output_directory / template.name).exists():
            (output_directory / template.name).write_bytes(template.read_bytes())
    typer.echo(
        f"The templates are in {output_directory}. Set that directory as `programme.letters`."
    )


@app.command("cohort")
def export_cohort(
    output_directory: OutputDirectoryOption,
    config_path: ConfigOption = DEFAULT_CONFIG,
) -> None:
    """Turn the recorded outcomes into a cohort for `train` and `evaluate`."""
    from agent.db.audit import record_audit
    from agent.screening.exports.site_cohort import export_site_cohort

    context = open_context(config_path)
    nodule_count, cancer_count = export_site_cohort(context, output_directory)
    with context.database.write() as session:
        record_audit(
            session, get_operator_name(), "exported cohort", detail=f"{nodule_count} nodules"
        )
    typer.echo(
        f"Wrote {format_count(nodule_count, 'nodule')}, with {format_count(cancer_count, 'cancer')}, "
        f"to {output_directory / 'cohort.csv'}."
    )
