"""`perinode check`: tests the disk, models, ports and peers, and gives a remedy for each failure."""

import json
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import NamedTuple

from agent.config import Config, Hl7ListenerConfig
from agent.context import AppContext
from agent.network.dimse.associations import send_c_echo
from agent.network.dimse.storage_scp import StorageScp
from agent.network.hl7.listener import run_mllp_listener
from agent.network.interfaces import Archive, ArchivedStudy, PeerError
from agent.network.peers import build_archives, build_destinations
from agent.operations.status import try_lock_node
from agent.pipeline.intake.inbox import Inbox
from agent.runtime.atomic_files import create_pending_file, write_durably
from agent.runtime.pluralize import format_count
from cadcore.errors import InputError

_WEB_REMEDY = "Check its `url`, its token or credentials, and its `authority`."
_HL7_REMEDY = "Check its host and port and, with TLS, its `authority`."


class CheckResult(NamedTuple):
    """The outcome of one check. `problem` is None if it passed."""

    name: str
    problem: str | None
    # The observed result or, if there is a problem, its remedy.
    detail: str


def check_model_files(config: Config) -> None:
    """Raise `InputError` at startup if `analysis.model` is invalid. Only workers load the models."""
    directory = config.analysis.model
    try:
        if directory and json.loads((directory / "risk.json").read_bytes())["format"] not in (1, 2):
            raise InputError(
                f"analysis.model: {directory} has a format that this release cannot read"
            )
    except (OSError, ValueError, KeyError, TypeError):
        raise InputError(f"analysis.model: {directory} has no readable risk.json") from None


def run_checks(context: AppContext) -> Iterator[CheckResult]:
    """Yield the result of each check. The ports are tested only if no node is running."""
    config = context.config
    yield CheckResult(
        "configuration and database",
        None,
        format_count(len(config.peers) + len(config.hl7.destinations), "peer"),
    )
    yield _run_check(
        "disk",
        partial(_check_disk, context),
        "Free some space, or give the node's user the data directory.",
    )
    yield _run_check(
        "model",
        partial(_check_models, config),
        "Set analysis.model to a directory from `perinode train`.",
    )
    for role, is_configured in (
        ("sender", config.get_peers("sender") or config.poll),
        ("destination", build_destinations(config)),
    ):
        if not is_configured:
            yield CheckResult(f"a {role}", "there is none", f"Give a peer the role {role!r}.")
    if config.backup:
        yield _run_check(
            "backup directory",
            partial(_check_backup_directory, config.backup.directory),
            "Make it, give it to the node's user, and list it in the unit's ReadWritePaths.",
        )
    inbox = Inbox(context)
    with ExitStack() as stack:
        if lock := try_lock_node(context):
            lock.close()
            yield _run_check(
                "port",
                partial(_check_dicom_port, config, inbox, stack),
                "Stop what holds it, or change node.port.",
            )
            if listener := config.hl7.listener:
                yield _run_check(
                    "HL7 port",
                    partial(_check_hl7_port, listener, config),
                    "Stop what holds it, or change hl7.listener.port.",
                )
        yield from check_peers(config)


def check_peers(config: Config, peer_name: str | None = None) -> Iterator[CheckResult]:
    """Yield the checks of each service of the peer `peer_name`, or of all peers."""
    node, unreachable_names = config.node, set()
    registration_remedy = (
        f"Register {node.ae_title} at the peer with this machine's address and port {node.port}"
    )
    # A peer that only sends need not accept a C-ECHO.
    for peer in config.peers:
        if peer.host and peer.roles != ("sender",) and peer_name in (None, peer.ae_title):
            remedy = f"Check its host, port and AE title. {registration_remedy}."
            echo_result = _run_check(
                f"{peer.ae_title} echo", partial(send_c_echo, node, peer), remedy
            )
            yield echo_result
            if echo_result.problem:
                unreachable_names.add(peer.ae_title)
    # The remedies for DICOMweb and HL7 peers.
    remedies = {peer.ae_title: _WEB_REMEDY for peer in config.peers if peer.url}
    remedies |= {peer.title: _HL7_REMEDY for peer in config.hl7.destinations}
    for archive in build_archives(config, lambda *_: ""):
        if (name := archive.name) not in unreachable_names and peer_name in (None, name):
            remedy = remedies.get(name, f"{registration_remedy}, with the right to query.")
            yield _run_check(f"{name} query", partial(_check_query, config, archive), remedy)
            remedy = remedies.get(
                name, f'{registration_remedy}, open that port, or set retrieve = "get".'
            )
            yield _run_check(f"{name} retrieve", partial(_check_retrieve, config, archive), remedy)
    for destination in build_destinations(config):
        if (name := destination.name) not in unreachable_names and peer_name in (None, name):
            remedy = remedies.get(name, "Enable them at the peer, or change its `outputs`.")
            yield _run_check(
                f"{name} {'delivery' if name in remedies else 'classes'}", destination.check, remedy
            )


def _check_backup_directory(directory: Path) -> str:
    with create_pending_file(directory, []):
        return f"{shutil.disk_usage(directory).free / 1e9:.1f} GB free"


def _run_check(name: str, check: Callable[[], str | None], remedy: str) -> CheckResult:
    try:
        return CheckResult(name, None, check() or "")
    except (InputError, PeerError, OSError) as error:
        return CheckResult(name, str(error), remedy)


def _check_disk(context: AppContext) -> str:
    probe = context.file_store.root / f".check-{time.time_ns()}"
    write_durably(probe, b"")
    try:
        probe.with_suffix(".link").hardlink_to(probe)
        probe.with_suffix(".link").unlink()
    finally:
        probe.unlink()
    free = f"{context.file_store.get_free_bytes() / 1e9:.1f} GB free"
    if context.is_low_on_disk:
        raise InputError(f"{free}, which is below storage.min_free_gb")
    return free


def _check_models(config: Config) -> str:
    from agent.pipeline.analysis.tasks import warm_up
    from cadcore.models import load_models

    warm_up(config.analysis.model)
    return ", ".join(load_models(config.analysis.model).identity.values())


def _check_dicom_port(config: Config, inbox: Inbox, stack: ExitStack) -> str:
    """Listen until `stack` closes, to receive the C-MOVE check and store any other incoming object."""
    stack.enter_context(StorageScp(config, inbox.accept, lambda *_: None).listen())
    return f"{config.node.host}:{config.node.port} is free"


def _check_hl7_port(listener: Hl7ListenerConfig, config: Config) -> str:
    def reject_message(_: object) -> None:
        raise BlockingIOError

    with run_mllp_listener(listener, config.node.tls, reject_message):
        return f"{listener.host}:{listener.port} is free"


def _find_recent_studies(config: Config, archive: Archive) -> list[ArchivedStudy]:
    today = config.get_today()
    for days in (1, 30, 36_500):
        if studies := archive.find_studies(days=(today - timedelta(days), today)):
            return studies
    return []


def _check_query(config: Config, archive: Archive) -> str:
    return f"{format_count(len(_find_recent_studies(config, archive)), 'study')} seen"


def _check_retrieve(config: Config, archive: Archive) -> str:
    readable = [
        series
        for study in _find_recent_studies(config, archive)[:5]
        for series in archive.find_series(study.uid)
        if series.modality == "CT" or series.is_annotation
    ]
    if not readable:
        return "not tried, since no recent study has a CT"
    archive.retrieve(min(readable, key=lambda series: series.instance_count or 10_000))
    return "one series came back"
