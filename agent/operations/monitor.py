"""The health and Prometheus endpoints."""

import json
import threading
from collections.abc import Iterable, Iterator
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer, make_server

from prometheus_client import CollectorRegistry, ProcessCollector, make_wsgi_app
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.exposition import ThreadingWSGIServer
from prometheus_client.registry import Collector

from agent.config import MonitorConfig
from agent.context import AppContext
from agent.network.dimse.storage_scp import make_listen_error
from agent.operations.status import read_status
from agent.runtime.heartbeats import read_heartbeats


class _StatusCollector(Collector):
    def __init__(self, context: AppContext) -> None:
        self._context = context

    def collect(self) -> Iterator[GaugeMetricFamily]:
        status = read_status(self._context)
        for name, help_text, value in (
            ("problems", "Problems that `perinode status` names", len(status.problems)),
            (
                "free_bytes",
                "Free space in the data directory",
                self._context.file_store.get_free_bytes(),
            ),
            ("inbox_objects", "Objects not yet in the database", status.inbox),
            ("due_studies", "Studies waiting for analysis", status.due),
            ("backfill_tasks", "Backfill searches and studies to go", status.backfill),
            (
                "seconds_since_last_study",
                "Since a live study began",
                status.seconds_since_last_study,
            ),
            (
                "seconds_since_last_backup",
                "Since the last good backup",
                status.seconds_since_last_backup,
            ),
            ("quality_shifts", "Scanners whose figures have shifted", status.quality_shifts),
        ):
            yield GaugeMetricFamily(f"perinode_{name}", help_text, value=value)
        alarms = GaugeMetricFamily(
            "perinode_alarm_seconds",
            "How long each alarm's subject has waited, if that is known",
            labels=["kind", "subject", "remedy"],
        )
        for alarm in status.alarms:
            alarms.add_metric([alarm.kind, alarm.subject, alarm.remedy], round(alarm.seconds))
        yield alarms
        stalled_seconds = {
            heartbeat.name: round(heartbeat.seconds_since_progress)
            for heartbeat in read_heartbeats(self._context.file_store.root)
        }
        for name, help_text, label, counts in (
            ("loop_silence_seconds", "Since each task last made progress", "loop", stalled_seconds),
            ("studies", "Studies by state", "state", status.studies),
            ("outbox_objects", "Objects waiting for a destination", "peer", status.outbox),
            (
                "pending_jobs",
                "Unfinished jobs by type",
                "type",
                {job_type: summary.pending for job_type, summary in status.jobs.items()},
            ),
        ):
            family = GaugeMetricFamily(f"perinode_{name}", help_text, labels=[label])
            for key, count in counts.items():
                family.add_metric([key], count)
            yield family


class _UnloggedRequestHandler(WSGIRequestHandler):
    timeout = 10

    def log_message(self, format: str, *args: Any) -> None:
        pass


def start_monitor(context: AppContext, settings: MonitorConfig) -> WSGIServer:
    """Serve `/health` and `/metrics` in a thread, and return the server for the caller to shut down."""
    registry = CollectorRegistry()
    registry.register(_StatusCollector(context))
    ProcessCollector(registry=registry)
    metrics = make_wsgi_app(registry)

    def handle_request(environ: dict[str, Any], start_response: Any) -> Iterable[bytes]:
        if environ["PATH_INFO"] == "/metrics":
            return metrics(environ, start_response)  # type: ignore[no-any-return]
        if environ["PATH_INFO"] != "/health":
            start_response("404 Not Found", [])
            return []
        status = read_status(context)
        start_response(
            "503 Service Unavailable" if status.problems else "200 OK",
            [("Content-Type", "application/json")],
        )
        return [json.dumps(status.as_json()).encode()]

    try:
        server = make_server(
            settings.host,
            settings.port,
            handle_request,
            ThreadingWSGIServer,
            _UnloggedRequestHandler,
        )
    except OSError as error:
        raise make_listen_error(error, settings.host, settings.port) from None
    threading.Thread(target=server.serve_forever, args=(0.1,), daemon=True).start()
    return server
