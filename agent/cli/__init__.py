"""The command line. Commands import what they need when they run, so that `--help` is instant."""

import atexit
import gc
import os
import sys

import typer

from agent.cli import accounts, analysis, cohorts, maintenance, operation, screening, setup
from cadcore.errors import InputError

_GLIBC_TUNABLES = (
    "glibc.malloc.arena_max=1:glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=1073741824"
)

app = typer.Typer(
    help="A DICOM node that analyses lung nodules on screening CT.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for commands in (setup, analysis, cohorts, operation, maintenance, screening):
    app.registered_commands += commands.app.registered_commands
app.add_typer(accounts.app, name="user")


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from agent import get_version

        typer.echo(f"perinode {get_version()}")
        raise typer.Exit


@app.callback()
def _configure_process(
    context: typer.Context,
    _version: bool = typer.Option(
        False, "--version", help="Print the version.", callback=_print_version
    ),
) -> None:
    # Parallelism is by process, so BLAS threads would only contend for the same cores.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # For workers: glibc then reuses freed arrays instead of mapping new pages.
    os.environ.setdefault("GLIBC_TUNABLES", _GLIBC_TUNABLES)
    if context.invoked_subcommand != "serve":
        # A short command is mostly imports, which make many objects and no garbage.
        gc.set_threshold(50_000)
        # Python would otherwise spend up to a second collecting them as it exits.
        atexit.register(gc.freeze)


def main() -> None:
    """Run the command line. An error of input, the disk or the database exits with one line."""
    try:
        app()
    except InputError as error:
        from agent.reporting.text.reason_messages import format_input_error

        sys.exit(f"Error: {format_input_error(error)}")
    except OSError as error:
        sys.exit(
            f"Error: {error.filename}: {error.strerror}" if error.filename else f"Error: {error}"
        )
    except Exception as error:
        from agent.db.drivers.errors import DATABASE_UNAVAILABLE_ERRORS, describe_database_error

        if not isinstance(error, DATABASE_UNAVAILABLE_ERRORS):
            raise
        sys.exit(f"Error: {describe_database_error(error)}")
