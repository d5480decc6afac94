"""A simulated hospital around one node. Each public method of `Site` is one step of a run."""

import copy
import logging
import shutil
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from datetime import date, timedelta
from functools import wraps
from itertools import count

from agent.db.event_types import PatientMerge
from agent.db.models import Patient
from agent.db.patients import find_patient, get_record_ids, resolve_merged_patient
from agent.db.studies import find_study, find_study_by_uid
from agent.demo.archive import LOOPBACK
from agent.dicom.results.source_images import create_uid
from agent.operations.status import read_status
from agent.runtime import clock
from agent.screening.imports.importer import import_rows, undo_import
from agent.screening.review.service import ReviewService, compute_study_digest, load_study_decisions
from agent.tabular.rows import Row
from cadcore.errors import InputError
from cadcore.findings import ReaderValues
from cadcore.interpretations import NoduleInterpretation
from tests.support.dicom.third_party_annotations import make_rejection_note
from tests.support.simulation import invariants
from tests.support.simulation.deployment import Deployment
from tests.support.simulation.derived_files import damage_file
from tests.support.simulation.faults import Fault, inject_faults
from tests.support.simulation.invariants import Violation
from tests.support.simulation.memory_peers import MemoryPeer
from tests.support.simulation.model import (
    ModelBackup,
    ModelPatient,
    ModelStudy,
    parse_dicom_report,
    parse_hl7_report,
)
from tests.support.simulation.pixels import NODULE_POSITIONS, make_tiny_series, simulate_pixels
from tests.support.simulation.runtime import simulate_runtime

# A fixed date, so that a seed gives the same run on every day.
START_DAY = date(2026, 6, 1)
PATIENT_COUNT = 3
MAX_STUDY_COUNT = 4
# A longer wait ends suspensions, as timeouts would, and runs the node at doubling intervals.
MAX_SHORT_WAIT_SECONDS = 600
_STEP_SECONDS = 0.05
_RECOVERY_SECONDS = 30 * 3600
_MAX_ALARM_SAMPLE_COUNT = 10
# The `MemoryPeer` attributes of each fault.
PEER_FAULTS = {
    "down": {"is_reachable": False},
    "refuses_queries": {"refuses_queries": True},
    "aborts_queries": {"aborts_queries": True},
    "fails_retrievals": {"retrieve_limit": 0},
    "aborts_retrievals": {"retrieve_limit": 6},
    "refuses_stores": {"refused_payloads": {"sr", "sr_planar", "oru"}},
    "aborts_after_store": {"aborts_after_store": True},
    "fails_commitment": {"fails_commitment": True},
}


class InvariantError(AssertionError):
    """A step has ended with `violations`."""

    def __init__(self, violations):
        super().__init__("\n".join(f"{kind}: {detail}" for kind, detail in violations))
        self.violations = violations


class _InternalErrorHandler(logging.Handler):
    """Reports each unexpected exception that the node logs, since no injected fault explains one."""

    def __init__(self, violations):
        super().__init__(logging.WARNING)
        self._violations = violations

    def emit(self, record):
        if "internal error" in (message := record.getMessage()):
            detail = logging.Formatter().format(record)[-1200:]
            self._violations.append(Violation(message[message.index("internal error") :], detail))


def list_backups(directory):
    return sorted(directory.glob("[0-9]*Z"))


def step(method):
    """Make `method` a step, which raises `InvariantError` for the violations that it causes."""

    @wraps(method)
    def run_step(site, **arguments):
        site.step_index += 1
        clock.sleep(_STEP_SECONDS)
        site.request_counts.clear()
        site.alarm_samples.clear()
        site.node.faults.is_disk_full = site.step_index <= site.disk_full_until_step
        site.node.faults.is_database_down = site.step_index <= site.database_down_until_step
        method(site, **arguments)
        if violations := site.violations[:]:
            site.violations.clear()
            raise InvariantError(violations)

    return run_step


def study_step(method):
    """Like `step`, but the index `study` is resolved to a `ModelStudy`, counting from the newest."""

    @step
    @wraps(method)
    def resolve_study(site, study, **arguments):
        if site.studies:
            method(site, site.studies[-1 - study % len(site.studies)], **arguments)

    return resolve_study


class Site:
    """A PACS, a DICOM viewer, a RIS and their users. `simulate_site` creates one."""

    def __init__(self, directory, simulated_time, faults, settings, create_database):
        self.node = Deployment(directory, simulated_time, faults, settings, self._record_request)
        self.is_held = settings["analysis"]["hold_for_review"]
        self._time, self._create_database = simulated_time, create_database
        self._patient_numbers = count(1)
        self.patients = [ModelPatient(next(self._patient_numbers)) for _ in range(PATIENT_COUNT)]
        # Steps act on `studies`, from which an erasure removes its own.
        self.studies, self.all_studies = [], []
        self.erased_patients, self.erased_studies = [], []
        self.step_index = self.disk_full_until_step = self.database_down_until_step = 0
        self.peer_faults, self.violations = {}, []
        # Both are of the current step. The key is a request's point, its peer or task, and its subject.
        self.request_counts, self.alarm_samples = Counter(), []
        self._unsent_studies, self._unerased_studies, self._import_ids = [], [], []
        self._backup = None
        self._clock_offset_days = 0
        self._paused_destinations = set()

    @property
    def erased_patient_ids(self):
        return {patient.id for patient in self.erased_patients}

    def is_usable_prior(self, prior, study):
        """Return whether the node could have known and used `prior` for `study`."""
        was_available = prior.archived_step < study.acknowledged_step or prior.acknowledged_step
        return bool(
            was_available
            and prior in self.studies
            and prior.patient is study.patient
            and prior.images[0].StudyDate < study.images[0].StudyDate
            and prior.is_intact
            and study.is_intact
        )

    def _record_request(self, point, name, subject):
        key = getattr(subject, "path", subject)
        self.request_counts[point, name, key] += 1
        if point == "commitment":
            self._sample_alarms()
        elif point == "store":
            peer = self.node.peers[name]
            report = (
                parse_dicom_report(peer.objects[subject.sop_uid])
                if subject.sop_uid
                else parse_hl7_report(peer.hl7_messages[-1])
            )
            accession = (
                report.accession if report else peer.objects[subject.sop_uid].AccessionNumber
            )
            (study,) = (study for study in self.all_studies if study.accession == accession)
            study.delivered_step = self.step_index
            if report and report.description:
                self.violations += invariants.check_report_may_leave(self, study, report)

    def _sample_alarms(self):
        is_failing = self.peer_faults.get("VIEWER") == "fails_commitment"
        if is_failing and len(self.alarm_samples) < _MAX_ALARM_SAMPLE_COUNT:
            self.alarm_samples.append(any("VIEWER" in str(a) for a in self.node.get_alarms()))

    def _add_study(self, patient, days_ago, diameters_mm, is_oversized=False):
        number = len(self.all_studies) + 1
        images = make_tiny_series(
            *diameters_mm,
            days_ago=days_ago + self._clock_offset_days,
            is_oversized=is_oversized,
            AccessionNumber=f"ACC{number}",
            # Scans within minutes of each other count as reconstructions of one.
            **dict.fromkeys(
                ("StudyTime", "AcquisitionTime"), f"{number // 3:02}{number % 3 * 2}100"
            ),
        )
        study = ModelStudy(images, self.patients[patient], self.step_index, is_oversized)
        study.is_intact = not is_oversized
        for image in images:
            study.patient.apply_to(image)
        self.node.pacs.add(images)
        self.studies.append(study)
        self.all_studies.append(study)
        return study

    def _send_study(self, study, image_count=None):
        """Send `study` or its rejection note. The PACS repeats a failed transfer in `converge`."""
        datasets = study.images[:image_count]
        if study.is_rejected:
            datasets = [make_rejection_note(*study.images, *study.foreign_images)]
        study.changed_step = self.step_index
        with suppress(ValueError):
            self._unsent_studies.remove(study)
        if self.node.try_send(datasets) and image_count is None:
            study.acknowledged_step = study.acknowledged_step or self.step_index
            study.acknowledged_patient = study.patient
        else:
            self._unsent_studies.append(study)

    @step
    def push_study(self, patient=0, days_ago=0, diameters_mm=(10,), image_count=None):
        """Archive a new CT and send it, or only its first `image_count` images."""
        if len(self.studies) < MAX_STUDY_COUNT:
            self._send_study(self._add_study(patient, days_ago, diameters_mm), image_count)

    @step
    def add_prior(self, patient=0, days_ago=365, diameters_mm=(6,), is_oversized=False):
        """Archive an earlier CT without sending it."""
        if len(self.studies) < MAX_STUDY_COUNT:
            self._add_study(patient, days_ago, diameters_mm, is_oversized)

    @study_step
    def resend_study(self, study):
        self._send_study(study)

    @study_step
    def correct_study(self, study, patient, is_resent=True):
        """Move `study` to `patient` in the PACS. Unless it `is_resent`, only a query reveals that."""
        if study.is_rejected:
            return
        study.patient, study.is_intact = self.patients[patient], False
        study.changed_step = self.step_index
        for image in study.images:
            study.patient.apply_to(image)
        if is_resent:
            self._send_study(study)

    @study_step
    def reject_study(self, study):
        study.is_rejected, study.is_intact = True, False
        for image in study.images:
            self.node.pacs.objects.pop(image.SOPInstanceUID, None)
        self._send_study(study)

    @study_step
    def push_foreign_image(self, study, patient):
        """Send an image of `patient` under the Study Instance UID of `study`."""
        if study.acknowledged_step and not study.is_rejected:
            image = copy.deepcopy(study.images[0])
            image.SOPInstanceUID, image.SeriesInstanceUID = create_uid(), create_uid()
            self.patients[patient].apply_to(image)
            study.foreign_images.append(image)
            self.node.try_send([image])

    def _review_study(self, model_study, decide):
        def post_form(context):
            with context.database.write() as session:
                study = find_study(session, model_study.uid)
                decide(ReviewService(session, context.config, study, "radiologist"))

        self.node.run_request(post_form)

    @study_step
    def decide_nodule(self, study, verdict, number=1):
        self._review_study(study, lambda service: service.record_verdict(number, verdict))

    @study_step
    def correct_nodule(self, study, diameter_mm):
        values = ReaderValues(long_axis_mm=diameter_mm, short_axis_mm=diameter_mm)
        self._review_study(
            study,
            lambda service: service.record_nodule_interpretation(1, NoduleInterpretation(), values),
        )

    @study_step
    def add_seed(self, study, position_index):
        self._review_study(
            study, lambda service: service.add_seed(NODULE_POSITIONS[position_index])
        )

    @study_step
    def sign_study(self, study, category="4A"):
        def sign(service):
            # The page has no form before the first findings.
            if digest := compute_study_digest(service.study):
                service.sign(category, False, digest)

        self._review_study(study, sign)

    @study_step
    def undo_decision(self, study, recency=0):
        """Undo a decision or a signature, counting `recency` from the latest."""

        def undo(service):
            events = load_study_decisions(service.session, service.study)
            if events := [event for event in events if not isinstance(event.payload, PatientMerge)]:
                service.revert_decision(events[-1 - recency % len(events)].id)

        self._review_study(study, undo)

    @step
    def import_table(self, kind, patient=0):
        """Import one row of `kind` about `patient`."""
        person, today = self.patients[patient], str(clock.get_datetime().date())
        accessions = [study.accession for study in self.studies if study.patient is person]
        cells = {
            "roster": {"name": person.name, "pack_years": "35", "phone": "555 0100"},
            "risk-factors": {"pack_years": "50", "family_history": "yes"},
            "final-categories": {"lung_rads": "3", "accession": "".join(accessions[-1:])},
            "outcomes": {"diagnosis": "benign", "method": "biopsy", "date": today},
            "events": {"event": "contacted", "date": today},
        }[kind]

        def post_table(context):
            rows = [Row(1, {"patient_id": person.id, **cells})]
            result = import_rows(context, kind, rows, "coordinator", confirmed=[1])
            self._import_ids += filter(None, [result.import_id])

        self.node.run_request(post_table)

    @step
    def undo_import(self):
        if self._import_ids:
            import_id = self._import_ids.pop()
            self.node.run_request(
                lambda context: undo_import(context, import_id, "coordinator", "error")
            )

    @step
    def merge_patients(self, source, target):
        patient_ids = self.patients[source].id, self.patients[target].id
        self.node.run_command("merge", *patient_ids, "--despite-differences")

    @step
    def unmerge_patient(self, patient):
        self.node.run_command("unmerge", self.patients[patient].id)

    @study_step
    def run_study_command(self, study, command):
        """Run `retry`, `resend` or `reprocess` for `study`."""
        self.node.run_command(command, study.uid)

    @study_step
    def queue_backfill(self, study):
        """Backfill the day of `study`."""
        day = date.fromisoformat(study.images[0].StudyDate)
        self.node.run_command("backfill", "--since", day, "--until", day)

    @step
    def pause_destination(self, name, is_paused=True):
        self._paused_destinations.add(name)
        self.node.run_command("pause" if is_paused else "resume", name)

    def _run_command_with_fault(self, fault, *arguments):
        if fault:
            self.node.armed_faults["command"] = Fault(*fault)
        try:
            return self.node.run_command(*arguments)
        finally:
            self.node.armed_faults.pop("command", None)

    def _retire_study(self, study):
        self.studies.remove(study)
        with suppress(ValueError):
            self._unsent_studies.remove(study)

    @step
    def erase_patient(self, patient, fault=None):
        """Erase `patient` under `fault`, the arguments of a `Fault`. A new person takes the index."""
        with self.node.web_context.database.read() as session:
            record_ids, patient_ids = [], {self.patients[patient].id}
            # Misfiled images and old revisions may name a person who has no record.
            with suppress(InputError):
                record = find_patient(session, self.patients[patient].id)
                record_ids = get_record_ids(session, resolve_merged_patient(session, record).id)
            patient_ids |= {session.get_one(Patient, key).external_id for key in record_ids}
            stored = {study: find_study_by_uid(session, study.uid) for study in self.all_studies}
        persons = [person for person in self.patients if person.id in patient_ids]
        for study, row in stored.items():
            is_filed_here = row is not None and row.patient_id in record_ids
            if study.patient in persons and not is_filed_here and (row or not record_ids):
                study.patient.may_return = True
            is_affected = is_filed_here or {study.patient, study.acknowledged_patient} & {*persons}
            if is_affected and study in self.studies:
                self._retire_study(study)
        outcome = self._run_command_with_fault(fault, "erase", self.patients[patient].id, "--yes")
        for person in persons:
            person.is_erasure_complete = outcome == "done"
            person.was_unknown = not record_ids and outcome != "done"
            self.erased_patients.append(person)
            self.patients[self.patients.index(person)] = ModelPatient(next(self._patient_numbers))

    @study_step
    def erase_study(self, study, fault=None):
        outcome = self._run_command_with_fault(fault, "erase", "--study", study.uid, "--yes")
        if outcome != "refused":
            self._retire_study(study)
            (self.erased_studies if outcome == "done" else self._unerased_studies).append(study)

    @step
    def back_up(self, fault=None):
        """Back up into the backup directory if the site has one, and else into a tar file."""
        settings = self.node.web_context.config.backup
        path = self.node.directory / f"backup-{self.step_index}.tar"
        previous_backups = list_backups(settings.directory) if settings else []
        outcome = self._run_command_with_fault(
            fault, "backup", *(() if settings else ("--out", path))
        )
        if outcome == "done":
            if settings:
                (path,) = set(list_backups(settings.directory)) - set(previous_backups)
            self._backup = ModelBackup(path, self.step_index)

    def replace_database(self):
        """Configure a new database if the site uses a server."""
        if self._create_database:
            self.node.base_settings["database_url"] = self._create_database()
        self.node.write_config(**self.node.settings)

    @step
    def restore_backup(self, fault=None):
        """Lose the data, and restore the last manual backup under `fault`.

        After a failure, the operator starts the node. If it starts with any study, they accept it.
        """
        if not (self._backup and self._backup.path.exists()):
            return
        self._end_node_faults()
        self.node.abandon_data(old_directory := self.node.directory / "old")
        self.replace_database()
        arguments = "restore", self._backup.path, "--erasures-from", old_directory
        if self._run_command_with_fault(fault, *arguments) != "done" and not (
            self.node.try_start() and read_status(self.node.context).studies
        ):
            self.node.stop()
            if self.node.run_command(*arguments) != "done":
                self.node.abandon_data(None)
                self.replace_database()
                assert self.node.run_command(*arguments) == "done", self.node.refusal
        shutil.rmtree(old_directory)
        self._import_ids.clear()
        for person in self.erased_patients:
            person.may_return |= person.was_unknown
        for study in self.all_studies:
            if study.delivered_step > self._backup.step:
                study.has_delivery_record = False
            if study.changed_step > self._backup.step:
                study.acknowledged_step = study.acknowledged_patient = None
                study.is_intact = study.has_delivery_record = False

    @step
    def wait(self, seconds):
        """Run the node while `seconds` pass. A wait beyond `keep_days` purges the images."""
        self._run_node(seconds)
        self.violations += invariants.check_backoff(self, seconds)
        if self.node.is_running:
            self.violations += invariants.check_failures_are_reported(self, seconds)

    def _run_node(self, seconds):
        node, start_seconds = self.node, self._time.elapsed_seconds
        if is_long := seconds > MAX_SHORT_WAIT_SECONDS:
            self._resume_tasks()
        while True:
            node.run_in_node(node.run_due_tasks)
            if any(key[0] == "commitment" for key in self.request_counts):
                self._sample_alarms()
            if (elapsed_seconds := self._time.elapsed_seconds - start_seconds) >= seconds:
                return
            job_delays = node.get_job_delays() if node.is_running else []
            delay_seconds = min([4 + 30 * elapsed_seconds, *job_delays])
            delay_seconds = max(delay_seconds, elapsed_seconds if is_long else 0)
            self._time.sleep(min(delay_seconds, seconds - elapsed_seconds) + 1e-6)

    @step
    def set_clock(self, offset_days):
        """Set the node's clock `offset_days` from the true time, which scanners keep."""
        self._set_clock(offset_days)

    def _set_clock(self, offset_days):
        self._clock_offset_days = offset_days
        clock.set_time(None)
        if offset_days:
            clock.set_time(clock.get_datetime() + timedelta(offset_days))

    @step
    def set_peer_fault(self, name, fault):
        """Replace the fault of the peer `name` by one of `PEER_FAULTS`, or by none."""
        self._set_peer_fault(name, fault)

    def _set_peer_fault(self, name, fault):
        peer = self.node.peers[name]
        contents = {"objects": peer.objects, "hl7_messages": peer.hl7_messages}
        vars(peer).update(vars(replace(MemoryPeer(**contents), **PEER_FAULTS.get(fault, {}))))
        self.peer_faults.pop(name, None)
        if fault:
            self.peer_faults[name] = fault

    @step
    def arm_fault(self, scope, kind, operation, skip_count):
        """Inject a `Fault` into the tasks whose names start with `scope`. See `armed_faults`."""
        self.node.armed_faults[scope] = Fault(kind, operation, skip_count)

    @step
    def fill_disk(self, step_count, has_database_space=False):
        self.node.faults.has_database_space = has_database_space
        self.disk_full_until_step = self.step_index + step_count

    @step
    def stop_database(self, step_count):
        self.database_down_until_step = self.step_index + step_count

    @step
    def kill_worker(self, kill_count=1):
        self.node.worker_kill_count = kill_count

    @step
    def restart_node(self, is_killed=False):
        """Stop or kill the node. The next step that needs it starts it."""
        if not is_killed:
            self._resume_tasks()
        self.node.kill() if is_killed else self.node.stop()

    @study_step
    def damage_file(self, study, pattern, damage="truncate"):
        """Damage the artifacts and cache files of `study` whose names match `pattern`."""
        file_store = self.node.web_context.file_store
        for get_directory in (file_store.get_artifact_directory, file_store.get_cache_directory):
            for path in sorted(get_directory(study.uid).glob(pattern)):
                study.is_intact = False
                damage_file(path, damage)

    @step
    def suspend_task(self, point):
        """Make a peer or the worker slow at `point`. See `NodeHarness.suspend_at`."""
        self.node.suspend_at(point)

    @step
    def occupy_worker(self):
        """Keep the worker busy with other studies until `resume_tasks`."""
        self.node.blocked_tasks.add("analysis")

    @step
    def resume_tasks(self):
        self._resume_tasks()

    def _resume_tasks(self):
        node = self.node
        node.blocked_tasks.clear()
        node.suspender.armed_points.clear()
        for point in node.suspender.suspended_points:
            node.run_in_node(lambda point=point: node.resume(point))

    def _end_node_faults(self):
        node = self.node
        self.disk_full_until_step = self.database_down_until_step = node.worker_kill_count = 0
        node.faults.is_disk_full = node.faults.is_database_down = False
        node.armed_faults.clear()
        self._resume_tasks()

    def _repeat_failed_erasures(self):
        """Repeat each erasure that reported no success. A refusal says that nothing is left."""
        for person in self.erased_patients:
            if not person.is_erasure_complete:
                self.node.run_command("erase", person.id, "--yes")
                person.is_erasure_complete = True
        while self._unerased_studies:
            self.erased_studies.append(study := self._unerased_studies.pop())
            self.node.run_command("erase", "--study", study.uid, "--yes")

    @step
    def converge(self):
        """End all faults, give the node over a day, and check every invariant.

        People do only what they are told to: repeat a command that failed, and `retry` on an alarm.
        """
        node, backup_settings = self.node, self.node.web_context.config.backup
        self._end_node_faults()
        self._set_clock(0)
        for name in list(self.peer_faults):
            self._set_peer_fault(name, None)
        for name in sorted(self._paused_destinations):
            node.run_command("resume", name)
        self._run_node(4)
        if not node.is_running:
            self.violations.append(Violation("node does not start", str(node.start_error)))
            return
        self._repeat_failed_erasures()
        for study in self._unsent_studies[:]:
            self._send_study(study)
        previous_backups = list_backups(backup_settings.directory) if backup_settings else None
        self._run_node(_RECOVERY_SECONDS)
        self._run_node(90)
        alarms = node.get_alarms()
        with node.web_context.database.read() as session:
            self.violations += invariants.check_result_or_alarm(self, session, alarms)
        if any("perinode retry" in alarm.remedy for alarm in alarms):
            node.run_command("retry")
            self._run_node(MAX_SHORT_WAIT_SECONDS)
            alarms = node.get_alarms()
        if backup_settings and list_backups(backup_settings.directory) == previous_backups:
            self.violations.append(Violation("scheduled backups have stopped", str(alarms)))
        with node.web_context.database.read() as session:
            self.violations += invariants.check_recovery(self, session, alarms)
            self.violations += invariants.check_priors(self, session)
            self.violations += invariants.check_destinations(self, session)
            self.violations += invariants.check_erasures(self, session)
            self.violations += invariants.check_purges(self, session)
        self.violations += invariants.check_projections(self)


@contextmanager
def simulate_site(
    directory, is_held=False, has_backups=False, keep_days=30, outputs=None, create_database=None
):
    """Yield a `Site` in `directory` whose node has started.

    `outputs` are the viewer's, by default the product's. `create_database` returns the URL of a
    new database on a server, and without it the site uses SQLite.
    """
    viewer = {"ae_title": "VIEWER", "host": LOOPBACK, "roles": ["destination"], "commitment": True}
    settings = {
        "pacs": {"roles": ["sender", "archive"]},
        "peers": [viewer | ({"outputs": list(outputs)} if outputs else {})],
        "hl7": {"destinations": [{"name": "RIS", "host": LOOPBACK}]},
        "analysis": {"hold_for_review": is_held},
        "priors": {"limit": 50},
        # A long wait runs the node at few times of day, which could all miss the default hours.
        "backfill": {"hours": ["00:00:00", "23:59:59"]},
        "storage": {"keep_days": keep_days},
    }
    if has_backups:
        (directory / "backups").mkdir()
        settings["backup"] = {"folder": "backups", "keep": 20}
    with ExitStack() as stack:
        simulated_time = stack.enter_context(simulate_runtime(0, START_DAY))
        stack.enter_context(simulate_pixels())
        faults = stack.enter_context(inject_faults())
        site = Site(directory, simulated_time, faults, settings, create_database)
        stack.enter_context(site.node.patch_product())
        stack.enter_context(site.node)
        stack.callback(site.node.kill)
        logger, handler = logging.getLogger("agent"), _InternalErrorHandler(site.violations)
        logger.addHandler(handler)
        stack.callback(logger.removeHandler, handler)
        # Hours of the node's warnings would fill pytest's capture.
        stack.callback(setattr, logger, "propagate", logger.propagate)
        logger.propagate = False
        site.replace_database()
        assert site.node.try_start(), site.node.start_error
        site.node.get_alarms()
        yield site
