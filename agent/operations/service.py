"""Runs a node with its maintenance tasks, monitor, backups and HL7 listener."""

import gc
import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

from agent.context import AppContext
from agent.db.node_lock import DatabaseNodeLock
from agent.jobs.errors import describe_exception
from agent.jobs.runner import build_job_task
from agent.jobs.scheduler import PeriodicTask
from agent.network.hl7.listener import run_mllp_listener
from agent.operations.alarms import check_orphaned_jobs
from agent.operations.backup.restore_state import require_complete_restore
from agent.operations.backup.schedule import enqueue_scheduled_backup, run_backup_job
from agent.operations.data_checks import (
    prepare_tombstones,
    require_matching_database,
)
from agent.operations.deliveries import delete_removed_peer_states
from agent.operations.erasure.job import run_erasure_job
from agent.operations.maintenance_jobs import run_pending_jobs
from agent.operations.retention import (
    enqueue_purges,
    remove_abandoned_scratch,
    run_purge_job,
    trim_decoded_cache,
)
from agent.operations.status import try_lock_node
from agent.pipeline.node import TASK_INTERVAL_SECONDS, Backends, Node
from agent.runtime.heartbeats import HeartbeatRegistry
from agent.screening.exports.history_pdf_job import run_history_pdf_jobs
from agent.screening.hl7_handlers.dispatcher import handle_message
from agent.screening.imports.queue import run_import_job
from cadcore.errors import InputError

log = logging.getLogger(__name__)


@contextmanager
def run_service(
    context: AppContext,
    heartbeats: HeartbeatRegistry | None = None,
    backends: Backends | None = None,
) -> Iterator[Node]:
    """Lock the data directory and yield a running node, which stops when the context exits."""
    config, heartbeats = context.config, heartbeats or HeartbeatRegistry()
    if (lock := try_lock_node(context)) is None:
        # Retry once, since `perinode status` takes the lock briefly to test it.
        time.sleep(0.2)
        lock = try_lock_node(context)
    if lock is None:
        raise InputError(f"another node is already running on {config.data_dir}")
    # A finished association is cyclic garbage. pynetdicom's own server also collects it.
    tasks = [
        *build_maintenance_tasks(context),
        PeriodicTask("collection of garbage", lambda _: gc.collect(), 20),
    ]
    with lock, ExitStack() as stack:
        database_lock = DatabaseNodeLock(context.database)
        database_lock.acquire()
        stack.callback(database_lock.release)
        # The lock is lost with its connection, as when PostgreSQL restarts.
        tasks.append(PeriodicTask("database lock", lambda _: database_lock.acquire(), 10))
        with suppress(OSError):
            heartbeats.register("supervisor", 30)
            heartbeats.write(context.file_store.root)
        run_startup_cleanup(context)
        if config.monitor:
            from agent.operations.monitor import start_monitor

            monitor = start_monitor(context, config.monitor)
            stack.callback(monitor.server_close)
            stack.callback(monitor.shutdown)
        if listener := config.hl7.listener:
            on_progress = heartbeats.register("HL7 listener", 30).record_progress
            stack.enter_context(
                run_mllp_listener(
                    listener, config.node.tls, partial(handle_message, context), on_progress
                )
            )
        yield stack.enter_context(Node(context, heartbeats, tasks, backends or Backends()))


def build_maintenance_tasks(context: AppContext) -> list[PeriodicTask]:
    """Build the periodic tasks that run beside the pipeline's. Their names are metric label values."""
    return [
        PeriodicTask(
            "drawing of histories",
            lambda _: run_history_pdf_jobs(context),
            2 * TASK_INTERVAL_SECONDS,
            600,
            job_type="history",
        ),
        PeriodicTask(
            "purge",
            lambda _: enqueue_purges(context),
            min(600, max(1, context.config.storage.retention_days * 8640)),
            3600,
        ),
        build_job_task(context, "purge jobs", "purge", run_purge_job, 3600),
        build_job_task(context, "erasures", "erasure", run_erasure_job, 3600),
        PeriodicTask("backup schedule", lambda _: enqueue_scheduled_backup(context), 10),
        build_job_task(context, "backup", "backup", run_backup_job, 3 * 3600),
        PeriodicTask("trimming of the cache", lambda _: trim_decoded_cache(context), 10, 600),
        PeriodicTask("standings", lambda _: context.update_expired_statuses(), 60, 900),
        build_job_task(context, "imports", "import", run_import_job, 1800),
    ]


def run_startup_cleanup(context: AppContext) -> None:
    """Remove or report what an earlier run, or another configuration, has left.

    Raises `InputError` if the node must not run on this data directory and database.
    """
    require_complete_restore(context)
    prepare_tombstones(context)
    require_matching_database(context)
    remove_abandoned_scratch(context, 0)
    # Before any other task, which might send a result of an erased patient.
    try:
        run_pending_jobs(context, "erasure", run_erasure_job)
    except Exception as error:
        log.warning("An erasure will be retried: %s", describe_exception(error, context))
    delete_removed_peer_states(context)
    with context.database.read() as session:
        for alarm in check_orphaned_jobs(session, context.config):
            log.warning("%s", alarm)
