"""Orthanc and DCMTK's storescu. Orthanc listens on every interface, so run it in a network namespace."""

import json
import os
import subprocess
from contextlib import contextmanager
from pathlib import Path
from urllib.request import Request, urlopen

import pytest

from agent.demo.archive import LOOPBACK, find_free_port
from tests.support.environment import find_program, wait_until


def wrap_in_network_namespace(*command):
    """Return `command`, wrapped to run with only a loopback interface."""
    as_root = ["--map-root-user"] if os.geteuid() else []
    script = f'{find_program("ip", "iproute2")} link set lo up && exec "$@"'
    unshare = find_program("unshare", "util-linux")
    return [unshare, "--net", *as_root, "sh", "-c", script, "sh", *command]


def find_dicomweb_plugin():
    plugin = Path("/usr/share/orthanc/plugins/libOrthancDicomWeb.so")
    if not plugin.exists():
        pytest.skip("needs Orthanc's DICOMweb plugin")
    return str(plugin)


class Orthanc:
    def __init__(self, port):
        self.port, self.http_port = port, find_free_port()
        self.url = f"http://{LOOPBACK}:{self.http_port}"

    def request(self, path, body=None, method=None):
        with urlopen(Request(self.url + path, body, method=method)) as response:
            return response.read()

    def find_instances(self, **query):
        body = json.dumps({"Level": "Instance", "Query": query}).encode()
        return json.loads(self.request("/tools/find", body))

    def register_node(self, port):
        body = json.dumps(["PERINODE", LOOPBACK, port]).encode()
        self.request("/modalities/node", body, "PUT")

    def delete_patients(self):
        for patient_id in json.loads(self.request("/patients")):
            self.request(f"/patients/{patient_id}", method="DELETE")

    def is_up(self):
        try:
            return bool(self.request("/system"))
        except OSError:
            return False


@contextmanager
def run_orthanc(directory, port=None, node_port=None, **settings):
    server = Orthanc(port or find_free_port())
    config = {
        **dict.fromkeys(("StorageDirectory", "IndexDirectory"), str(directory / "orthanc")),
        "DicomAet": "PACS",
        "DicomPort": server.port,
        "HttpPort": server.http_port,
        "RemoteAccessAllowed": False,
        "AuthenticationEnabled": False,
        **settings,
    }
    (directory / "orthanc.json").write_text(json.dumps(config))
    process = subprocess.Popen(
        [find_program("Orthanc", "Orthanc"), directory / "orthanc.json"],
        stderr=subprocess.DEVNULL,
        env=os.environ | {"TCP_NODELAY": "1"},
    )
    try:
        wait_until(server.is_up)
        if node_port:
            server.register_node(node_port)
        yield server
    finally:
        process.kill()
        process.wait()


def run_storescu(port, called, *paths, propose="--propose-jls-lossless"):
    options = ["-R", propose, "+sd", "-aet", "PACS", "-aec", called, LOOPBACK, str(port)]
    command = [find_program("storescu", "DCMTK"), *options, *paths]
    subprocess.run(command, check=True, env=os.environ | {"TCP_NODELAY": "1"})
