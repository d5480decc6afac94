"""What the simulated hospital knows, against which the node is judged."""

from dataclasses import dataclass, field
from pathlib import Path


@dataclass(eq=False)
class ModelPatient:
    """A person, whose ID and name occur nowhere else."""

    number: int
    is_erasure_complete: bool = False
    # `erase` found nothing to record, so an older backup may still hold this person.
    was_unknown: bool = False
    # The PACS or a backup holds a study of this person that the erasure could not know of.
    may_return: bool = False

    @property
    def id(self):
        return f"MRN-{self.number:03}-SIM"

    @property
    def name(self):
        return f"Simulated{self.number:03}^Person"

    def apply_to(self, dataset):
        dataset.PatientID, dataset.PatientName = self.id, self.name
        dataset.PatientBirthDate = f"{1950 + self.number % 20}0101"


@dataclass(eq=False)
class ModelStudy:
    """A CT in the PACS. Each `..._step` is an index into the run's steps."""

    images: list
    patient: ModelPatient
    archived_step: int
    is_oversized: bool = False
    # The last time that the PACS changed or sent it, and that a destination received a result.
    changed_step: int = 0
    delivered_step: int = 0
    # The first time that the node acknowledged all of it. None if it has no result to give.
    acknowledged_step: int | None = None
    acknowledged_patient: ModelPatient | None = None
    foreign_images: list = field(default_factory=list)
    is_rejected: bool = False
    # It was never moved, rejected or damaged, so the node has no reason not to compare it.
    is_intact: bool = True
    # False once a restore or an erasure has deleted the record of what was delivered.
    has_delivery_record: bool = True

    @property
    def uid(self):
        return self.images[0].StudyInstanceUID

    @property
    def accession(self):
        return self.images[0].AccessionNumber


@dataclass(frozen=True)
class ModelBackup:
    path: Path
    step: int


@dataclass(frozen=True)
class Report:
    """A DICOM object or an HL7 message of the node's that a destination holds."""

    accession: str
    patient_id: str
    # From `describe_findings`.
    description: str
    # False for a SEG or a capture.
    is_report: bool = True

    @property
    def signed_digest(self):
        digest = self.description.split()[1].removeprefix("signed=")
        return None if digest == "None" else digest


def parse_dicom_report(dataset):
    """Return the `Report` of `dataset`, or None for a rejection note."""
    if dataset.Modality == "KO":
        return None
    is_report = dataset.Modality == "SR"
    return Report(dataset.AccessionNumber, dataset.PatientID, dataset.ImageComments, is_report)


def parse_hl7_report(message):
    """Return the `Report` of `message`. A retraction has an empty description."""
    segments = [line.split("|") for line in message.split("\r")]
    (patient,), (request,) = ([s for s in segments if s[0] == name] for name in ("PID", "OBR"))
    descriptions = [
        segment[5]
        for segment in segments
        if segment[0] == "OBX" and segment[11] != "W" and segment[5].startswith("category=")
    ]
    return Report(request[18], patient[3].split("^")[0], "".join(descriptions))


def list_held_reports(peer):
    """Return what `peer` still shows after its rejection notes and retractions, oldest first."""
    rejected_uids = {
        reference.ReferencedSOPInstanceUID
        for dataset in peer.objects.values()
        if dataset.Modality == "KO"
        for item in dataset.ContentSequence
        for reference in item.get("ReferencedSOPSequence", ())
    }
    reports = [
        parse_dicom_report(dataset)
        for uid, dataset in peer.objects.items()
        if uid not in rejected_uids
    ]
    messages = {}
    for report in map(parse_hl7_report, peer.hl7_messages):
        messages.pop((report.accession, report.patient_id), None)
        messages[report.accession, report.patient_id] = report
    return [report for report in (*reports, *messages.values()) if report and report.description]
