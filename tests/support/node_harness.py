"""A node that runs the product's tasks in the test's thread, with no sockets, threads or sleeps."""

import math
import shutil
from collections import Counter, defaultdict
from functools import partial
from unittest import mock

from sqlalchemy import func, select

from agent.db.models import Job, PeerState
from agent.operations import service
from agent.operations.service import build_maintenance_tasks, run_startup_cleanup
from agent.operations.status import try_lock_node
from agent.pipeline.analysis.workers import WorkerError
from agent.pipeline.node import Backends, Node
from agent.runtime import clock
from agent.runtime.heartbeats import HeartbeatRegistry
from tests.support.caching import get_cache_path, memoize_on_disk
from tests.support.dicom.files import encode_for_inbox
from tests.support.fault_injection import WorkerKilled
from tests.support.node_base import InProcessWorker, NodeBase, get_schema_digest
from tests.support.simulation.memory_peers import InMemoryArchive, InMemoryDestination, MemoryPeer
from tests.support.simulation.runtime import InlineExecutor, seed_identifiers
from tests.support.simulation.suspension import TaskSuspender

INSTANCE_INTERVAL_SECONDS = 0.001
MAX_PASS_COUNT = 200


class _HarnessWorker(InProcessWorker):
    """A worker that `harness` can kill, and can suspend before it returns a result."""

    def __init__(self, harness, settings):
        super().__init__(settings)
        self._harness = harness

    def run(self, task, *arguments):
        self._harness.on_event("worker_request", task)
        try:
            if self._harness.worker_kill_count:
                self._harness.worker_kill_count -= 1
                raise WorkerKilled
            result = super().run(task, *arguments)
        except WorkerKilled:
            raise WorkerError("the analysis killed its worker") from None
        self._harness.on_event("worker", task)
        return result


class _UnscheduledNode(Node):
    """A node that opens no listener and starts no thread."""

    def __enter__(self):
        return self


class NodeHarness(NodeBase):
    """Use it within `simulate_runtime`. Tasks run only inside `run_due_tasks`, `advance` and the waits.

    It has no listener or monitor. Those need a `LiveNode`.
    """

    # No socket is opened to it.
    pacs_port = 104

    def __init__(self, directory, simulated_time):
        super().__init__(directory)
        self._time = simulated_time
        # By AE title, or by the name of an HL7 destination. They outlive a restart.
        self.peers = defaultdict(MemoryPeer)
        self._tasks = []
        # Tasks whose names start with one of these do not run, as if they were busy.
        self.blocked_tasks = set()
        # The worker dies in each of its next tasks, this many times.
        self.worker_kill_count = 0
        self.suspender = TaskSuspender()

    @property
    def pacs(self):
        return self.peers["PACS"]

    def start(self, **settings):
        """Start with `settings`, after stopping if it runs."""
        self.stop()
        self.configure(**settings)
        self.running.enter_context(try_lock_node(self.context))
        run_startup_cleanup(self.context)
        tasks = build_maintenance_tasks(self.context)
        return self._attach(Node(self.context, HeartbeatRegistry(), tasks, self._build_backends()))

    restart = start

    def start_service(self, **settings):
        """Like `start`, but through `run_service`, with all of its checks and tasks."""
        self.stop()
        self.configure(**settings)
        heartbeats = HeartbeatRegistry()
        # The supervisor's thread does not run.
        heartbeats.register("supervisor", math.inf)
        with mock.patch.object(service, "Node", _UnscheduledNode):
            node = self.running.enter_context(
                service.run_service(self.context, heartbeats, self._build_backends())
            )
        return self._attach(node)

    def _attach(self, node):
        self.inbox, self._scheduler = node.inbox, node.scheduler
        tasks = [node.scheduler.build_clock_task(), *node.build_tasks()]
        self._tasks = [task for task in tasks if task.name != "collection of garbage"]
        self._next_run_times = dict.fromkeys(self._tasks, 0.0)
        self.run_due_tasks()
        return self

    @property
    def is_running(self):
        return bool(self._tasks)

    def stop(self):
        for point in self.suspender.suspended_points:
            self.resume(point)
        self._tasks = []
        super().stop()

    def start_from_snapshot(self, scenario, *arguments, **settings):
        """Start from the state in which `scenario(node, *arguments)` leaves a new node.

        The scenario runs once in a test run for each set of `arguments` and `settings`. Later
        calls copy its data directory, its peers and its time. Returns a copy of its return value.
        """
        key = scenario.__module__, scenario.__qualname__, arguments, settings, get_schema_digest()
        data_directory = self.directory / "data"
        snapshot_directory = get_cache_path("data directory", key)
        assert self.base_settings == {"data_dir": "data"}, "a snapshot needs SQLite in `data`"
        assert not (data_directory.exists() or self.peers), "a snapshot needs an unused node"

        def create_snapshot():
            with seed_identifiers(repr(key)):
                result = scenario(self.start(**settings), *arguments)
            self.stop()
            self.context.database.engine.dispose()
            shutil.rmtree(snapshot_directory, ignore_errors=True)
            shutil.move(data_directory, snapshot_directory)
            return result, self.peers, self._time.elapsed_seconds

        result, self.peers, self._time.elapsed_seconds = memoize_on_disk(create_snapshot, key)
        shutil.copytree(snapshot_directory, data_directory)
        self.start(**settings)
        return result

    def send(self, *datasets, calling="PACS", release=True):
        """Put `datasets` into the inbox as one association does. A refusal raises its error."""
        (sender,) = (peer for peer in self.context.config.peers if peer.ae_title == calling)
        instance_counts = Counter()
        for dataset in datasets:
            self._time.sleep(INSTANCE_INTERVAL_SECONDS)
            received = encode_for_inbox(dataset, calling)
            instance_counts[self.inbox.accept(received, sender, False)] += 1
        if release:
            self.context.transfers.record_close(instance_counts)

    def run_due_tasks(self):
        """Run the tasks until they change no job, without advancing the clock to later jobs."""
        assert self._tasks, "the node is not running"
        job_changes = self.context.database.job_notifier
        for _ in range(MAX_PASS_COUNT):
            change_count = job_changes.notification_count
            for task in filter(self._is_due, self._tasks):
                self._step_task(task)
            if job_changes.notification_count == change_count:
                self.write_heartbeats()
                return
        raise AssertionError(f"jobs still change after {MAX_PASS_COUNT} passes, with no back-off")

    def write_heartbeats(self):
        self._scheduler.write_heartbeats()

    def run_task(self, name_prefix):
        """Run each task whose name starts with `name_prefix` once, whether it is due or not."""
        tasks = [task for task in self._tasks if task.name.startswith(name_prefix)]
        assert tasks, f"no running task has a name that starts with {name_prefix!r}"
        for task in tasks:
            if not self.suspender.is_suspended(task):
                self._step_task(task)

    def suspend_at(self, point):
        """Suspend the next task that reaches `point` until `resume`. The other tasks keep running.

        "query" precedes an archive's response, and "retrieve" is halfway through a series. "store"
        follows a destination's store and "worker" a worker's task, each before the node learns of it.
        """
        self.suspender.armed_points.add(point)

    def resume(self, point):
        """Let the task that is suspended at `point` finish its run."""
        self.suspender.resume_task(point)

    def on_event(self, point, name, subject=None):
        """Called by the peer or worker task `name` at each named point of a request."""
        self.suspender.reach_point(point)

    def _step_task(self, task):
        def run_once():
            delay_seconds = self._scheduler.run_once(task)
            self._next_run_times[task] = clock.get_monotonic_time() + delay_seconds

        self.suspender.run_task(task, run_once)

    def advance(self, seconds):
        """Let `seconds` pass, and run each job when it is due."""
        self._run_until(lambda: False, seconds)

    def wait_until(self, condition, timeout_seconds=3600):
        """Run jobs and advance the clock until `condition` returns a true value, and return that."""
        result = self._run_until(condition, timeout_seconds)
        assert result, f"condition still false after {timeout_seconds} simulated seconds"
        return result

    def _run_until(self, condition, timeout_seconds):
        start_seconds = self._time.elapsed_seconds
        while True:
            self.run_due_tasks()
            elapsed_seconds = self._time.elapsed_seconds - start_seconds
            if (result := condition()) or elapsed_seconds >= timeout_seconds:
                return result
            # Periodic tasks run at each stop. Without a job to stop for, the stops grow further apart.
            step_seconds = min(max(1.0, elapsed_seconds), timeout_seconds - elapsed_seconds)
            self._time.sleep(min([step_seconds, *self.get_job_delays()]) + 1e-6)

    def _is_due(self, task):
        """A task that waits for jobs would be notified, so only a failure makes it wait."""
        if task.name.startswith(tuple(self.blocked_tasks)) or self.suspender.is_suspended(task):
            return False
        if (task.notifier or task.job_type) and not self._scheduler.has_failed(task):
            return True
        return self._next_run_times[task] <= clock.get_monotonic_time()

    def get_job_delays(self):
        """Return the seconds until the next job is due, and until a failing peer is tried again."""
        now = clock.get_time()
        return [
            due_time - now
            for column in (Job.due_at, PeerState.next_at)
            for due_time in self.query_rows(select(func.min(column)).where(column > now))
            if due_time is not None
        ]

    def _build_backends(self):
        create_worker = partial(_HarnessWorker, self)
        return Backends(
            self._build_archives, self._build_destinations, create_worker, InlineExecutor
        )

    def _build_archives(self, config, accept):
        return [
            InMemoryArchive(self.peers[peer.ae_title], config, peer, accept, self.on_event)
            for peer in config.get_peers("archive")
        ]

    def _build_destinations(self, config):
        dicom = [
            InMemoryDestination(
                self.peers[peer.ae_title],
                peer.ae_title,
                peer.outputs,
                peer.commitment,
                self.on_event,
            )
            for peer in config.get_peers("destination")
        ]
        hl7 = [
            InMemoryDestination(
                self.peers[peer.title], peer.title, ("oru",), on_event=self.on_event
            )
            for peer in config.hl7.destinations
        ]
        return [*dicom, *hl7]
