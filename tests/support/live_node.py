"""A node with its real threads and sockets, and a DIMSE archive, on loopback."""

import subprocess
import sys

from agent.demo.archive import MemoryArchive, find_free_port, send_datasets
from agent.operations.service import run_service
from agent.pipeline.node import Backends
from agent.runtime.heartbeats import HeartbeatRegistry
from tests.support.environment import wait_until
from tests.support.node_base import InProcessWorker, NodeBase


class LiveNode(NodeBase):
    """A node in this process or in a subprocess, with a PACS."""

    wait_until = staticmethod(wait_until)

    def __init__(self, directory):
        super().__init__(directory)
        self.port, self.log_file = find_free_port(), directory / "node.log"
        self.pacs = MemoryArchive(self.port)
        # A test must not depend on the machine's free disk space.
        self.base_settings |= {"node": {"port": self.port}, "storage": {"min_free_gb": 0}}

    @property
    def pacs_port(self):
        return self.pacs.port

    def start(self, pacs_class=MemoryArchive, real_workers=False, **settings):
        """Start the node in this process and, unless `pacs_class` is None, the PACS."""
        self.configure(**settings)
        if pacs_class:
            self.start_pacs(pacs_class)
        if real_workers or self.context.config.analysis.scheduler:
            backends = Backends()
        else:
            backends = Backends(create_worker=InProcessWorker)
        self.heartbeats = HeartbeatRegistry()
        self.inbox = self.running.enter_context(
            run_service(self.context, self.heartbeats, backends)
        ).inbox
        return self

    def start_pacs(self, pacs_class=MemoryArchive):
        """Serve the objects of `pacs` on its port with a `pacs_class`."""
        if type(self.pacs) is not pacs_class:
            objects, self.pacs = self.pacs.objects, pacs_class(self.port, self.pacs.port)
            self.pacs.objects = objects
        self.resources.enter_context(self.pacs)

    def restart(self, **settings):
        self.stop()
        return self.start(pacs_class=None, **settings)

    def spawn(self, **popen_options):
        """Run `perinode serve` in a process of its own, and return that."""
        command = [sys.executable, "-m", "agent", "serve", *self.config_option]
        log = self.running.enter_context(self.log_file.open("a"))
        process = subprocess.Popen(command, stderr=log, **popen_options)
        self.running.callback(process.wait)
        self.running.callback(process.kill)
        return process

    def wait_until_listening(self, start_count=1):
        wait_until(lambda: self.log_file.read_text().count("is listening") >= start_count)

    def send(self, *datasets, calling="PACS"):
        assert not any(send_datasets(datasets, self.port, calling))
