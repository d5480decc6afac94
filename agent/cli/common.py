"""Options, the application context and terminal output that the commands share."""

import getpass
import os
import shlex
from collections.abc import Iterable, Sequence
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from cadcore.errors import InputError

if TYPE_CHECKING:
    from agent.context import AppContext
    from cadcore.findings import Findings

DEFAULT_CONFIG = Path("perinode.toml")
ConfigOption = Annotated[
    Path, typer.Option("--config", envvar="PERINODE_CONFIG", help="The configuration file.")
]
DateOption = Annotated[
    datetime | None, typer.Option(formats=["%Y-%m-%d"], help="A date such as 2026-01-31.")
]
OutputDirectoryOption = Annotated[Path, typer.Option("--out", help="The output directory.")]
ModelOption = Annotated[
    Path | None,
    typer.Option("--model", help="A model directory to use instead of the shipped one."),
]
PatientArgument = Annotated[str, typer.Argument(help="A Patient ID, or a database ID such as #12.")]


def open_context(config_path: Path, finish_imports: bool = True) -> "AppContext":
    """Open the application context. With `finish_imports`, first complete any interrupted import."""
    from agent.config import load_config
    from agent.context import AppContext

    os.umask(0o077)
    config = load_config(config_path)
    _require_directory_owner(config.data_dir)
    context = AppContext.open(config)
    if finish_imports:
        from agent.screening.imports.queue import resume_abandoned_imports

        resume_abandoned_imports(context)
    return context


def _require_directory_owner(data_directory: Path) -> None:
    """Refuse root on another user's data directory, since the node could not read its new files."""
    if os.geteuid() == 0 and data_directory.exists() and (owner_id := data_directory.stat().st_uid):
        try:
            owner = data_directory.owner()
        except KeyError:
            owner = f"#{owner_id}"
        raise InputError(
            f"{data_directory} belongs to the user {owner}, who could not read files written by "
            f"root; run the command with `sudo -u {shlex.quote(owner)}`"
        )


def get_operator_name() -> str:
    """Return the shell user's name as the audit trail records it."""
    return f"shell:{os.environ.get('SUDO_USER') or getpass.getuser()}"


def print_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Print `rows` under `header`. Cells are plain text, never Rich markup."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for name in header:
        table.add_column(name, overflow="fold")
    for row in rows:
        table.add_row(*(Text(to_printable("" if cell is None else str(cell))) for cell in row))
    console = Console()
    Console(width=console.width if console.is_terminal else 200).print(table)


def to_printable(text: str) -> str:
    """Replace each non-printable character, such as a terminal escape, with a space."""
    return "".join(character if character.isprintable() else " " for character in text)


def print_findings(findings: "Findings") -> None:
    """Print a study's category, a table of its nodules, and its remarks."""
    from agent.reporting.text import findings as findings_text

    typer.echo(
        f"{findings_text.format_heading(findings)}. {findings_text.format_management(findings)}\n"
    )
    if findings.nodules:
        has_no_category = findings.with_detections and not findings.with_detections.category
        header = ("Nodule", "Location", "Type", "mm", "mm3", "Change", "Probability", "Class")
        print_table(
            (*header, "Due" if has_no_category else "Lung-RADS"),
            [
                (
                    findings_text.format_nodule_name(nodule).removeprefix("Nodule "),
                    nodule.location,
                    findings_text.TYPE_NAMES[nodule.type],
                    nodule.measurement and nodule.measurement.mean_diameter_mm,
                    nodule.measurement and nodule.measurement.volume_mm3,
                    nodule.change,
                    nodule.risk and findings_text.format_percent(nodule.risk.probability),
                    nodule.triage,
                    nodule.category or (nodule.recommendation and nodule.recommendation.due),
                )
                for nodule in findings.nodules
            ],
        )
        typer.echo()
    typer.echo("\n".join(findings_text.list_remarks(findings)))
