"""Commands that set a node up and run it."""

import gc
import os
import signal
import sys
import threading
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from agent.cli.common import DEFAULT_CONFIG, ConfigOption, open_context, print_findings
from cadcore.errors import InputError

app = typer.Typer()


def _install_stop_handlers() -> threading.Event:
    """Return an event that SIGTERM and SIGINT set."""
    stop_event = threading.Event()
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(signal_number, lambda *_: stop_event.set())
    return stop_event


@app.command("demo")
def start_demo(
    output_directory: Annotated[
        Path, typer.Option("--out", help="The directory for the results.")
    ] = Path("demo-output"),
    web: Annotated[
        bool, typer.Option("--web", help="Then serve a small synthetic programme.")
    ] = False,
) -> None:
    """Run the whole pipeline on a synthetic scan, with an embedded archive on loopback."""
    from agent.demo.runner import run_demo, start_demo_environment

    with start_demo_environment() as environment:
        findings = run_demo(environment, output_directory, typer.echo)
        typer.echo()
        typer.echo("The reporting system received this HL7 message:\n")
        typer.echo("\n".join(environment.messages[-1].lines) + "\n")
        print_findings(findings)
        typer.echo(
            f"\nThe SR, the SEG and the images that the archive received are in {output_directory}."
        )
        if web:
            from agent.demo.screening import serve_screening_demo

            with serve_screening_demo(environment, typer.echo):
                _install_stop_handlers().wait()


@app.command("serve")
def serve_node(config_path: ConfigOption = DEFAULT_CONFIG) -> None:
    """Run the node until SIGTERM or SIGINT."""
    from agent.operations.diagnostics import check_model_files
    from agent.operations.service import run_service
    from agent.runtime.heartbeats import HeartbeatRegistry
    from agent.runtime.logging_config import configure_logging
    from agent.runtime.systemd import notify_systemd

    context = open_context(config_path, finish_imports=False)
    stop_event = _install_stop_handlers()
    heartbeats = HeartbeatRegistry()
    check_model_files(context.config)
    configure_logging()
    # Each association has two threads, whose stacks count against a cap on memory.
    threading.stack_size(2 << 20)
    with ExitStack() as stack:
        if context.config.web:
            from agent.web.server import run_web_server

            stack.enter_context(
                run_web_server(
                    context,
                    context.config.web,
                    heartbeats.register("web application", 60).record_progress,
                )
            )
        stack.enter_context(run_service(context, heartbeats))
        # Objects loaded so far are permanent, and a GC pass over them would stall a sender.
        gc.freeze()
        notify_systemd("READY=1")
        while not stop_event.wait(1):
            if heartbeats.is_responsive:
                notify_systemd("WATCHDOG=1")
        notify_systemd("STOPPING=1")
    # Every job is idempotent, so a thread blocked on an unresponsive peer is not joined.
    sys.stderr.flush()
    os._exit(0)


@app.command("init")
def init_config(
    config_path: ConfigOption = DEFAULT_CONFIG,
    pacs: Annotated[
        str, typer.Option(help="The PACS as AE_TITLE@HOST:PORT.")
    ] = "PACS@127.0.0.1:4242",
    data_dir: Annotated[str, typer.Option(help="Where the node keeps its data.")] = "data",
) -> None:
    """Write a configuration file to start from."""
    from agent.config import ERASURE_KEY_FILE_NAME, generate_initial_config
    from agent.runtime.key_files import create_key_file

    if config_path.exists():
        raise InputError(f"{config_path} already exists")
    text = generate_initial_config(pacs, data_dir)
    config_path.parent.mkdir(parents=True, exist_ok=True)
    config_path.touch(0o640)
    config_path.write_text(text, encoding="utf-8")
    create_key_file(config_path.with_name(ERASURE_KEY_FILE_NAME))
    typer.echo(
        f"Wrote {config_path}. Register the node at the PACS, then run `perinode check --config {config_path}`."
    )


@app.command("check")
def run_diagnostics(config_path: ConfigOption = DEFAULT_CONFIG) -> None:
    """Test the configuration, disk, model and every peer, and say how to fix each failure."""
    from agent.operations.diagnostics import run_checks

    failure_count = 0
    for result in run_checks(open_context(config_path)):
        if result.problem is None:
            typer.echo(f"ok      {result.name}" + (f": {result.detail}" if result.detail else ""))
        else:
            failure_count += 1
            typer.echo(f"FAILED  {result.name}: {result.problem}\n        {result.detail}")
    raise typer.Exit(int(failure_count > 0))
