"""Searches for violations with Hypothesis's stateful testing, and shortens a failure to a replay."""

import tempfile
import time
import traceback
from collections import Counter
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import hypothesis
from hypothesis import stateful
from hypothesis import strategies as st
from hypothesis.internal.conjecture.engine import ConjectureRunner
from hypothesis.internal.conjecture.providers import HypothesisProvider

from tests.support.simulation.invariants import DAY_SECONDS, Violation
from tests.support.simulation.site import InvariantError, simulate_site

ACTION_COUNT_PER_RUN = 20
_SHRINK_TIMEOUT_SECONDS = 120
# In each of these tuples, a value that is listed more often is drawn more often.
_PATIENTS = (0, 0, 0, 0, 1, 1, 2)
_STUDIES = (0, 0, 0, 0, 1, 1, 2, 3)
_FAULT_KINDS = ("crash", "crash", "error")
_COMMAND_FAULTS = (
    *[None] * 30,
    *((kind, "commit", index) for kind in _FAULT_KINDS for index in (*range(8), *range(20))),
    *((kind, "file", 2 * index**2) for kind in _FAULT_KINDS for index in range(10)),
)
_SKIP_COUNTS = (*range(8), 11, 16, 23, 32, 45)
_LONG_WAITS_SECONDS = (3 * DAY_SECONDS, 40 * DAY_SECONDS)
# The wait that follows each action. None lets the next action precede the node's tasks.
_WAITS_SECONDS = (4, 4, 4, 4, 40, 0, None, None, None)
# These give the node nothing new to do.
_ACTIONS_WITHOUT_WAIT = (
    *("wait", "add_prior", "arm_fault", "damage_file", "fill_disk"),
    *("kill_worker", "occupy_worker", "stop_database", "suspend_task"),
)
SITE_OPTIONS = {
    "is_held": (False, True),
    "has_backups": (False, False, False, True),
    "keep_days": (30, 2),
    "outputs": (("sr",), ("sr",), ("sr",), None, ("sr", "seg", "rejection_note")),
}


class Action(NamedTuple):
    """A method of `Site`, and the values from which each of its arguments is drawn."""

    name: str
    parameters: dict


def define_action(method_name, weight=1, /, **parameters):
    return [Action(method_name, parameters)] * weight


_PUSH = define_action(
    "push_study",
    patient=_PATIENTS,
    days_ago=(0, 0, 20, 100),
    diameters_mm=((10,), (10,), (7,), (6, 10), (10, 7), ()),
    image_count=(*[None] * 9, 6),
)
_ADD_PRIOR = define_action(
    "add_prior",
    patient=_PATIENTS,
    days_ago=(365, 730),
    diameters_mm=((6,), (6,), (10,), ()),
    is_oversized=(False, False, False, False, True),
)
_CORRECT = define_action(
    "correct_study", study=_STUDIES, patient=(1, 0, 2), is_resent=(True, True, True, False)
)
_ERASE = define_action("erase_patient", patient=(0, 0, 1, 2), fault=_COMMAND_FAULTS)
_BACK_UP = define_action("back_up", fault=(*[None] * 200, *_COMMAND_FAULTS))
_SIGN = define_action("sign_study", study=_STUDIES, category=("4A", "2", None))
_UNDO = define_action("undo_decision", study=_STUDIES, recency=(0, 0, 0, 1, 2))
_DESTINATION_FAULTS = ("down", "down", "refuses_stores", "aborts_after_store", None, None, None)
# Swarm testing: each run has `COMMON_ACTIONS`, and only a few of the other groups, so that it
# combines those often.
COMMON_ACTIONS = [*define_action("wait", 2, seconds=(60, 360, *_LONG_WAITS_SECONDS)), *_PUSH]
ACTION_GROUPS = {
    "priors": [*_PUSH, *_ADD_PRIOR * 2, *define_action("resend_study", 2, study=_STUDIES)],
    "corrections": [
        *_CORRECT * 3,
        *define_action("reject_study", study=_STUDIES),
        *define_action("resend_study", study=_STUDIES),
    ],
    "decisions": [
        *define_action(
            "decide_nodule", 2, study=_STUDIES, verdict=("accept", "reject"), number=(1, 1, 2)
        ),
        *define_action("correct_nodule", study=_STUDIES, diameter_mm=(5, 16)),
        *define_action("add_seed", study=_STUDIES, position_index=(0, 1)),
        *_SIGN,
        *_UNDO * 2,
    ],
    "signatures": [*_SIGN * 3, *_UNDO * 2],
    "records": [
        *define_action(
            "import_table",
            3,
            kind=("roster", "risk-factors", "final-categories", "outcomes", "events"),
            patient=_PATIENTS,
        ),
        *define_action("undo_import"),
        *define_action("merge_patients", source=(1, 0, 2), target=(0, 1)),
        *define_action("unmerge_patient", patient=(1, 0)),
    ],
    "commands": [
        *define_action(
            "run_study_command", 2, study=_STUDIES, command=("retry", "resend", "reprocess")
        ),
        *define_action("queue_backfill", study=_STUDIES),
        *define_action("pause_destination", name=("VIEWER", "RIS"), is_paused=(True, False)),
        *define_action("merge_patients", source=(1, 0, 2), target=(0, 1)),
    ],
    "erasures": [
        *_ERASE * 2,
        *_CORRECT,
        *define_action("erase_study", study=_STUDIES, fault=_COMMAND_FAULTS),
        *define_action("push_foreign_image", study=_STUDIES, patient=(1, 0, 2)),
    ],
    "backups": [
        *_BACK_UP,
        *define_action("restore_backup", 2, fault=_COMMAND_FAULTS),
        *_ERASE,
    ],
}
FAULT_GROUPS = {
    "archive": define_action(
        "set_peer_fault",
        2,
        name=("PACS",),
        fault=(
            *("down", "refuses_queries", "aborts_queries"),
            *("fails_retrievals", "fails_retrievals", "aborts_retrievals", None, None),
        ),
    ),
    "destinations": [
        *define_action(
            "set_peer_fault", 3, name=("VIEWER",), fault=(*_DESTINATION_FAULTS, "fails_commitment")
        ),
        *define_action("set_peer_fault", name=("RIS",), fault=_DESTINATION_FAULTS),
    ],
    "slowness": [
        *define_action(
            "suspend_task", 2, point=("retrieve", "retrieve", "store", "worker", "query")
        ),
        *define_action("occupy_worker"),
        *define_action("resume_tasks"),
    ],
    "crashes": [
        *define_action(
            "arm_fault",
            4,
            scope=(
                *("node", "receive", "command", "intake", "lookup"),
                *("analysis", "delivery", "purge", "purge", "backup", "erasure"),
            ),
            kind=_FAULT_KINDS,
            operation=("commit", "file"),
            skip_count=_SKIP_COUNTS,
        ),
        *define_action("restart_node", is_killed=(False, True)),
    ],
    "maintenance crashes": define_action(
        "arm_fault",
        scope=("purge", "purge", "backup", "erasure"),
        kind=_FAULT_KINDS,
        operation=("commit", "file"),
        skip_count=_SKIP_COUNTS,
    ),
    "slow retrievals": define_action("suspend_task", 2, point=("retrieve",)),
    "outages": [
        *define_action("fill_disk", step_count=(1, 2, 4), has_database_space=(False, True)),
        *define_action("stop_database", step_count=(1, 2, 4)),
    ],
    "worker": [
        *define_action("kill_worker", kill_count=(1, 2, 3)),
        *define_action(
            "damage_file",
            2,
            study=_STUDIES,
            pattern=("lung-map*", "patch*", "search*", "*result*", "*"),
            damage=("truncate", "empty", "garble", "delete"),
        ),
    ],
    "clock": define_action("set_clock", 2, offset_days=(0, 0, 40, 3, -3)),
}
# The action groups, fault groups and site options of a run. None is a random group. The named
# combinations share state, so they are drawn more often than chance would.
PROFILES = (
    *[((None, None), (None, None), {})] * 3,
    (("signatures",), ("destinations", "slowness"), {"is_held": True}),
    (("signatures", "corrections"), ("destinations", None), {"is_held": True}),
    (("priors",), ("archive", "slowness"), {}),
    (("priors",), ("slow retrievals",), {}),
    (("priors",), ("worker", None), {}),
    ((None,), ("maintenance crashes",), {"keep_days": 2}),
    (("erasures",), ("crashes",), {}),
    (("backups",), ("crashes", "clock"), {"has_backups": True}),
)


@dataclass
class Run:
    """The arguments of `simulate_site`, and each step as a method of `Site` with its arguments."""

    options: dict
    steps: list = field(default_factory=list)

    def format_replay(self):
        """Return the source of a test that repeats this run."""

        def format_arguments(arguments):
            return [f"{name}={value!r}" for name, value in arguments.items()]

        options = ", ".join(["tmp_path", *format_arguments(self.options)])
        lines = ["def test_replay(tmp_path):", f"    with simulate_site({options}) as site:"]
        for name, arguments in self.steps:
            lines.append(f"        site.{name}({', '.join(format_arguments(arguments))})")
        return "\n".join(lines)


@contextmanager
def _open_site(options, create_database):
    with (
        tempfile.TemporaryDirectory(prefix="perinode-simulation-") as directory,
        simulate_site(Path(directory), **options, create_database=create_database) as site,
    ):
        yield site


def _run_step(site, name, arguments):
    """Run one step, and return its violations. Any other exception is a violation too."""
    try:
        getattr(site, name)(**arguments)
    except InvariantError as error:
        return error.violations
    except Exception as error:
        return [Violation(f"exception: {type(error).__name__}", traceback.format_exc(-6))]
    return []


def shrink_run(run, kind, create_database=None, timeout_seconds=_SHRINK_TIMEOUT_SECONDS):
    """Remove steps from `run` while it still gives a violation of `kind`.

    Hypothesis's own shrinker needs thousands of runs, and each takes about a second.
    """

    def reproduce_violation(steps):
        with _open_site(run.options, create_database) as site:
            for index, step in enumerate(steps):
                if kind in {violation.kind for violation in _run_step(site, *step)}:
                    return steps[: index + 1]
        return None

    steps, deadline = run.steps, time.monotonic() + timeout_seconds
    chunk_size = max(1, len(steps) // 4)
    while chunk_size:
        end = len(steps) - 1
        while end > 0 and time.monotonic() < deadline:
            start = max(0, end - chunk_size)
            steps = reproduce_violation(steps[:start] + steps[end:]) or steps
            end = min(start, len(steps) - 1)
        chunk_size //= 2
    return Run(run.options, steps)


@dataclass
class Search:
    """Random runs, and their totals. With `stops_at_failure`, the first violation ends them."""

    create_database: object = None
    stops_at_failure: bool = True
    # Each violation, with the run up to its step.
    failures: list = field(default_factory=list)
    # Of the runs without a violation: "runs", "steps", "task runs" and "injected faults".
    totals: Counter = field(default_factory=Counter)

    def run(self, seed, run_count, timeout_seconds=float("inf")):
        """Make `run_count` runs that depend on `seed` alone, and start none after `timeout_seconds`."""
        attributes = {"search": self, "deadline": time.monotonic() + timeout_seconds}
        machine_class = type("SiteMachine", (_SiteMachine,), attributes)
        settings = hypothesis.settings(
            max_examples=run_count,
            stateful_step_count=ACTION_COUNT_PER_RUN,
            phases=[hypothesis.Phase.generate],
            suppress_health_check=list(hypothesis.HealthCheck),
            derandomize=False,
        )
        with (
            # Those include the constants of all imported modules, which vary between test runs.
            mock.patch.object(HypothesisProvider, "_maybe_draw_constant", lambda *_, **__: None),
            # Otherwise most runs would nearly repeat the one before.
            mock.patch.object(ConjectureRunner, "generate_mutations_from", lambda *_: None),
        ):
            stateful.run_state_machine_as_test(
                hypothesis.seed(seed)(machine_class), settings=settings
            )
        return self

    def format_failure(self):
        """Return the first violation, and its shortened replay."""
        violation, run = self.failures[0]
        replay = shrink_run(run, violation.kind, self.create_database).format_replay()
        return f"{violation.kind}: {violation.detail}\n\n{replay}"


_sample_from = cache(st.sampled_from)


def _draw_arguments(data, parameters):
    return {name: data.draw(_sample_from(values)) for name, values in parameters.items()}


def _draw_groups(data, groups, names):
    """Return the actions of the `groups` called `names`, where None stands for a random one."""
    names = [name or data.draw(_sample_from(tuple(groups))) for name in names]
    return [action for name in names for action in groups[name]]


class _SiteMachine(stateful.RuleBasedStateMachine):
    """Runs random actions on one site, and ends with `converge`."""

    search = deadline = None

    def __init__(self):
        super().__init__()
        search = self.search
        # Hypothesis cannot be stopped early, so its remaining runs draw their steps and do nothing.
        has_failed = search.failures and search.stops_at_failure
        self._is_skipped = has_failed or time.monotonic() > self.deadline
        self._exit_stack, self._run = ExitStack(), None
        self._failure_count = len(search.failures)

    @stateful.initialize(data=st.data())
    def open_site(self, data):
        action_groups, fault_groups, fixed_options = data.draw(st.sampled_from(PROFILES))
        options = _draw_arguments(data, SITE_OPTIONS) | fixed_options
        faults = _draw_groups(data, FAULT_GROUPS, fault_groups)
        self._actions = [
            *COMMON_ACTIONS,
            *_draw_groups(data, ACTION_GROUPS, action_groups),
            *faults,
        ]
        if not self._is_skipped:
            site = _open_site(options, self.search.create_database)
            self._site, self._run = self._exit_stack.enter_context(site), Run(options)
        # Most actions need a study, and a fault that comes first meets its first analysis.
        first_actions = [data.draw(st.sampled_from(faults)), *_PUSH]
        for action in [
            *_ADD_PRIOR * ("priors" in action_groups),
            *first_actions,
            *_BACK_UP * ("backups" in action_groups),
        ]:
            self.run_action(data, action)

    @stateful.rule(data=st.data())
    def run_random_action(self, data):
        index = data.draw(_sample_from(range(len(self._actions))))
        self.run_action(data, self._actions[index])

    def run_action(self, data, action):
        self.run_step(action.name, _draw_arguments(data, action.parameters))
        wait_seconds = data.draw(_sample_from(_WAITS_SECONDS))
        if wait_seconds is not None and action.name not in _ACTIONS_WITHOUT_WAIT:
            self.run_step("wait", {"seconds": wait_seconds})

    def run_step(self, name, arguments):
        if self._is_skipped:
            return
        self._run.steps.append((name, arguments))
        for violation in _run_step(self._site, name, arguments):
            self.search.failures.append((violation, Run(self._run.options, self._run.steps[:])))

    def teardown(self):
        with self._exit_stack:
            if self._run is None:
                return
            self.run_step("converge", {})
        if len(self.search.failures) == self._failure_count:
            node = self._site.node
            self.search.totals += {
                "runs": 1,
                "steps": len(self._run.steps),
                "task runs": node.task_run_count,
                "injected faults": node.faults.injected_count,
            }
