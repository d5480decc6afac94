"""`perinode serve` as systemd runs it: one process analyzes one study, and is then terminated."""

import json
import os
import re
import socket
import urllib.request
from types import SimpleNamespace

import pytest

from agent.demo.archive import LOOPBACK, find_free_port
from tests.support.live_node import LiveNode
from tests.support.scenarios import analyze_annotated_study


def fetch_text(port, path):
    with urllib.request.urlopen(f"http://{LOOPBACK}:{port}/{path}") as response:
        return response.read().decode()


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    """What could be observed of the process, from its start to its exit."""
    monitor_port, socket_name = find_free_port(), f"perinode-test-{os.getpid()}"
    with (
        LiveNode(tmp_path_factory.mktemp("serve")) as node,
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd,
    ):
        node.configure(monitor={"port": monitor_port}).start_pacs()
        systemd.bind(f"\0{socket_name}")
        systemd.settimeout(120)
        process = node.spawn(env=os.environ | {"NOTIFY_SOCKET": f"@{socket_name}"})
        notifications = [systemd.recv(64), systemd.recv(64)]
        systemd.close()
        images = analyze_annotated_study(node, PatientName="PHANTOM")
        health, metrics = (fetch_text(monitor_port, path) for path in ("health", "metrics"))
        process.terminate()
        return SimpleNamespace(
            notifications=notifications,
            results=node.get_results(images),
            health=health,
            metrics=metrics,
            exit_code=process.wait(10),
            log=node.log_file.read_text(),
        )


def test_serve_notifies_systemd(service):
    assert service.notifications == [b"READY=1", b"WATCHDOG=1"]


def test_serve_delivers_result(service):
    assert len(service.results) == 1


def test_serve_reports_health(service):
    assert json.loads(service.health)["studies"] == {"done": 1}


def test_serve_exports_metrics(service):
    assert re.search(r"^perinode_seconds_since_last_study \d", service.metrics, re.MULTILINE)


def test_serve_exits_cleanly_on_sigterm(service):
    assert service.exit_code == 0


def test_serve_logs_json_without_warnings(service):
    assert {json.loads(line)["level"] for line in service.log.splitlines()} == {"info"}


def test_serve_reveals_no_patient_identifier(service):
    assert "PHANTOM" not in service.log + service.metrics + service.health


def test_serve_rejects_data_directory_in_use(live_node, cli):
    assert "already running" in cli("serve", *live_node.start().config_option, fails=True)


@pytest.mark.parametrize("section", ["node", "monitor"])
def test_serve_rejects_port_in_use(live_node, cli, section):
    with socket.create_server((LOOPBACK, 0)) as server:
        live_node.configure(**{section: {"port": server.getsockname()[1]}})
        assert "already in use" in cli("serve", *live_node.config_option, fails=True)
