"""The processes of a simulated site: its node, its commands and its web application."""

import io
import os
import shutil
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from functools import cache
from pathlib import Path

import pytest
import typer.main
from pydicom.sr.coding import Code
from sqlalchemy.exc import SQLAlchemyError

from agent.cli import app
from agent.config import load_config
from agent.context import AppContext
from agent.db.database import Database
from agent.jobs import scheduler
from agent.jobs.queue import has_due_job
from agent.network.hl7 import oru
from agent.operations.status import read_status
from agent.pipeline.analysis import dispatcher
from agent.runtime import clock
from cadcore.errors import InputError
from tests.support.node_base import get_empty_database
from tests.support.node_harness import NodeHarness
from tests.support.simulation.derived_files import clear_file_caches
from tests.support.simulation.faults import SimulatedCrash
from tests.support.simulation.pixels import describe_findings

# A command or a request ends with one of these when the disk or the database fails.
FAULT_ERRORS = (OSError, SQLAlchemyError)
_DUE_TIMES_QUERY = (
    "SELECT kind, due_at FROM jobs WHERE due_at IS NOT NULL UNION ALL SELECT '', next_at FROM peers"
)
_DESCRIPTION_CODE = Code("1", "99SIMULATION", "Description")


@cache
def _get_click_command():
    return typer.main.get_command(app)


class Deployment(NodeHarness):
    """Runs the node and the commands under `faults`, and restarts the node after a crash.

    `on_request(point, name, subject)` sees each event of a peer or the worker, without faults.
    """

    def __init__(self, directory, simulated_time, faults, settings, on_request):
        super().__init__(directory, simulated_time)
        self.faults, self.settings, self._on_request = faults, settings, on_request
        # By the prefix of a task's name, or by "node", "receive" or "command".
        self.armed_faults = {}
        self.task_run_count = 0
        # Why the node last failed to start, and why a request was last refused.
        self.start_error = self.refusal = None
        self._due_times_key, self._due_times = None, []
        self._databases, self._web_context = [], None

    @property
    def data_directory(self):
        return self.directory / "data"

    @property
    def web_context(self):
        """The context of another process, whose open connection keeps SQLite's log over a crash."""
        if self._web_context is None:
            self._web_context = AppContext.open(load_config(self.config_file))
        return self._web_context

    @contextmanager
    def patch_product(self):
        """Track each `Database`, label each ORU, and shorten migrations and the polling of jobs."""
        initialize, migrate = Database.__init__, Database.migrate
        iter_observations = oru._iter_examination_observations
        _, empty_database = get_empty_database()

        def initialize_and_track(database, *arguments, **keywords):
            initialize(database, *arguments, **keywords)
            self._databases.append(database)

        def copy_schema_and_migrate(database, *arguments, **keywords):
            path = Path(database.engine.url.database)
            if database.is_sqlite and path.exists() and not path.stat().st_size:
                with self.faults.activate(False):
                    database.engine.dispose()
                    path.write_bytes(empty_database)
            migrate(database, *arguments, **keywords)

        def iter_labelled_observations(findings):
            yield oru._ObxObservation(_DESCRIPTION_CODE, describe_findings(findings))
            yield from iter_observations(findings)

        with pytest.MonkeyPatch.context() as patch, ExitStack() as stack:
            patch.setattr(Database, "__init__", initialize_and_track)
            patch.setattr(Database, "migrate", copy_schema_and_migrate)
            patch.setattr(oru, "_iter_examination_observations", iter_labelled_observations)
            for module in (scheduler, dispatcher):
                patch.setattr(module, "has_due_job", self._has_due_job)
            # Commands change the umask.
            stack.callback(os.umask, os.umask(0o077))
            stack.callback(self.close_databases)
            yield

    def close_databases(self, kept_count=0):
        """Close the connections of all but the first `kept_count` databases that are open."""
        while len(self._databases) > kept_count:
            self._databases.pop().engine.dispose()

    def on_event(self, point, name, subject=None):
        with self.faults.activate(False):
            self._on_request(point, name, subject)
        super().on_event(point, name, subject)

    def _load_due_times(self):
        """Return the job type and due time of each job and each peer's retry, cached until a commit."""
        key = self.context, self.faults.commit_count
        if self._due_times_key != key:
            with self.faults.activate(False), self.context.database.engine.connect() as connection:
                self._due_times = connection.exec_driver_sql(_DUE_TIMES_QUERY).all()
            self._due_times_key = key
        return self._due_times

    def _has_due_job(self, database, job_type):
        if self.faults.is_database_down:
            return has_due_job(database, job_type)
        now = clock.get_time()
        return any(kind == job_type and due_at <= now for kind, due_at in self._load_due_times())

    def get_job_delays(self):
        now = clock.get_time()
        return [due_at - now for _, due_at in self._load_due_times() if due_at > now]

    def write_heartbeats(self):
        """Do nothing, since `get_alarms` writes them for their only reader."""

    def get_alarms(self):
        if self.is_running:
            super().write_heartbeats()
        return read_status(self.web_context).alarms

    @contextmanager
    def _apply_armed_fault(self, name):
        """Make the fault that is armed for `name` count its fault points within the block."""
        scope = next((scope for scope in self.armed_faults if name.startswith(scope)), None)
        if scope is None or self.faults.fault:
            yield
            return
        self.faults.fault = self.armed_faults.pop(scope)
        try:
            yield
        finally:
            if self.faults.fault:
                self.armed_faults[scope], self.faults.fault = self.faults.fault, None

    def _step_task(self, task):
        self.task_run_count += 1
        with self._apply_armed_fault(task.name):
            super()._step_task(task)

    def run_in_node(self, function):
        """Call `function` in the node's process, which is started if needed. Return if it completed."""
        try:
            with self.faults.activate(), self._apply_armed_fault("node"):
                if not (self.is_running or self.try_start()):
                    return False
                function()
        except SimulatedCrash:
            self.kill()
            return False
        return True

    def try_start(self):
        """Start the node, and return False if it refuses or a fault prevents it."""
        clear_file_caches()
        try:
            self.start_service(**self.settings)
        except (InputError, *FAULT_ERRORS) as error:
            self.start_error = error
            with suppress(*FAULT_ERRORS):
                self.stop()
            return False
        return True

    def configure(self, **settings):
        """Like the harness's, but without faults in writing the configuration file."""
        if hasattr(self, "context"):
            self.context.database.engine.dispose()
        with self.faults.activate(False):
            self.write_config(**settings)
        self.context = AppContext.open(load_config(self.config_file))
        return self

    def kill(self):
        """End the node's process, including its suspended tasks, and let none of it clean up."""
        with self.faults.activate():
            crash = self.faults.crash()
            for point in self.suspender.suspended_points:
                with suppress(SimulatedCrash):
                    self.suspender.resume_task(point, crash)
        self.faults.has_crashed = False
        self.stop()

    def try_send(self, datasets):
        """Send `datasets` from the PACS, and return whether the node acknowledged all of them."""

        def send():
            with self._apply_armed_fault("receive"):
                self.send(*datasets)

        try:
            return self.run_in_node(send)
        except OSError:
            return False

    def run_request(self, function):
        """Call `function(context)` in the web process, and return "done", "refused" or "failed"."""
        context = self.web_context
        return self._run_process(lambda: function(context))

    def _run_process(self, function):
        injected_count = self.faults.injected_count
        try:
            with self.faults.activate(), self._apply_armed_fault("command"):
                function()
        except SimulatedCrash:
            self.faults.has_crashed = False
            return "failed"
        except (InputError, *FAULT_ERRORS) as error:
            has_outage = self.faults.is_disk_full or self.faults.is_database_down
            if has_outage or self.faults.injected_count > injected_count:
                return "failed"
            if not isinstance(error, InputError):
                raise
            self.refusal = error
            return "refused"
        return "done"

    def run_command(self, *arguments):
        """Run `perinode` with `arguments` as a process of its own, and return as `run_request` does."""
        command_line = [*map(str, (*arguments, *self.config_option))]

        def run():
            with (
                ExitStack() as stack,
                redirect_stdout(io.StringIO()),
                redirect_stderr(io.StringIO()),
            ):
                stack.callback(self.close_databases, len(self._databases))
                _get_click_command().main(command_line, standalone_mode=False)

        return self._run_process(run)

    def abandon_data(self, target_directory):
        """Stop all processes, and move the data directory away, or delete it without a target."""
        self.stop()
        self.close_databases()
        self._web_context = None
        if target_directory:
            self.data_directory.rename(target_directory)
        else:
            shutil.rmtree(self.data_directory, ignore_errors=True)
        clear_file_caches()
