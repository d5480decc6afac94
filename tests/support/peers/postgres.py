"""A PostgreSQL server on loopback."""

import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import pytest

from agent.demo.archive import LOOPBACK, find_free_port


class PostgresServer:
    def __init__(self, program_directory, directory):
        self._program_directory, self._directory = program_directory, directory
        self._user = "postgres" if os.geteuid() == 0 else None
        self._port, self._database_numbers = find_free_port(), count(1)

    def start(self):
        if self._user:
            shutil.chown(self._directory, self._user)
        self._run("initdb", "-D", "db", "-U", "perinode", "-A", "trust", "-E", "UTF8", "--no-sync")
        options = f"-h {LOOPBACK} -p {self._port} -k {self._directory} -F"
        self._run("pg_ctl", "-D", "db", "-l", "log", "-o", options, "-w", "start")

    def stop(self):
        self._run("pg_ctl", "-D", "db", "-m", "immediate", "stop")

    def create_database(self):
        """Create an empty database, and return its URL."""
        name = f"test_{next(self._database_numbers)}"
        self._run("createdb", "-h", LOOPBACK, "-p", self._port, "-U", "perinode", name)
        return f"postgresql://perinode@{LOOPBACK}:{self._port}/{name}"

    def _run(self, program, *arguments):
        subprocess.run(
            [self._program_directory / program, *map(str, arguments)],
            user=self._user,
            cwd=self._directory,
            check=True,
            stdout=subprocess.DEVNULL,
        )


@contextmanager
def run_postgres():
    pytest.importorskip("pg8000", reason="needs the postgres extra")
    programs = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    if not programs:
        pytest.skip("needs PostgreSQL")
    with tempfile.TemporaryDirectory() as directory:
        server = PostgresServer(programs[-1].parent, directory)
        server.start()
        try:
            yield server
        finally:
            server.stop()
