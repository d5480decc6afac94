"""Exports the site's labeled nodules as a cohort for `train` and `evaluate`, with no name, ID or date."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sqlalchemy import select
from sqlalchemy.orm import Session, undefer

from agent.cohorts.images import write_image
from agent.context import AppContext
from agent.db.batch_queries import iter_batches
from agent.db.event_log import load_event_logs
from agent.db.models import EventRecord, Patient, Study
from agent.db.patients import resolve_merged_patient
from agent.db.studies import get_studies_by_patient, load_findings
from agent.screening.follow_up.labeled_nodules import LabeledNodule, find_labeled_nodules
from agent.screening.history import create_patch_reader
from agent.storage.artifacts import PatchReader
from agent.tabular.writer import write_rows
from cadcore.errors import InputError
from cadcore.features.context import CHANGE, PATIENT, compute_change_features
from cadcore.parallel import map_parallel

_COLUMNS = (
    *("nodule_id", "patient_id", "image", "x", "y", "z", "label"),
    *(feature.name for feature in (*PATIENT.features, *CHANGE.features)),
)


def _iter_labeled_nodules(session: Session) -> Iterator[LabeledNodule]:
    """Yield the nodules that have an outcome, ordered by the patient's database ID."""
    outcome_patient_ids = select(EventRecord.patient_id).filter_by(kind="outcome")
    patients = session.scalars(select(Patient).where(Patient.id.in_(outcome_patient_ids))).all()
    for patient_ids in iter_batches(
        sorted({resolve_merged_patient(session, patient).id for patient in patients})
    ):
        studies = get_studies_by_patient(session, patient_ids, undefer(Study.findings))
        logs = load_event_logs(session, patient_ids)
        for patient_id in patient_ids:
            yield from find_labeled_nodules(studies[patient_id], logs[patient_id].get_outcomes())


def export_site_cohort(context: AppContext, output_directory: Path) -> tuple[int, int]:
    """Write `cohort.csv` and its images, and return the counts of nodules and of cancers."""
    (output_directory / "images").mkdir(parents=True, exist_ok=True)
    with context.database.read() as session:
        labeled_nodules = list(_iter_labeled_nodules(session))
        tasks = [
            (create_patch_reader(session, context.file_store, [labeled.study.uid]), labeled)
            for labeled in labeled_nodules
        ]
    rows = list(
        filter(None, map_parallel(lambda pair: _export_nodule(output_directory, *pair), tasks))
    )
    if not rows:
        raise InputError("no analysed nodule has a recorded outcome yet")
    write_rows(output_directory / "cohort.csv", _COLUMNS, rows)
    return len(rows), sum(row["label"] for row in rows)


def _export_nodule(
    output_directory: Path, patch_reader: PatchReader, labeled: LabeledNodule
) -> dict[str, Any] | None:
    """Write a nodule's retained patch and return its row, or return None if it has no patch."""
    findings, pseudonym = load_findings(labeled.study), f"p{labeled.study.patient_id}"
    assert findings is not None
    nodule = next(
        candidate for candidate in findings.nodules if candidate.number == labeled.nodule["number"]
    )
    if (patch := patch_reader(labeled.study.uid, nodule.position_mm)) is None:
        return None
    nodule_id = f"{pseudonym}-n{nodule.number}"
    write_image(patch, output_directory / "images" / f"{nodule_id}.nii.gz")
    return {
        **dict(findings.factors),
        **{
            key.removeprefix("change."): rate
            for key, rate in compute_change_features(nodule.growth).items()
        },
        **dict(zip("xyz", nodule.position_mm, strict=True)),
        "nodule_id": nodule_id,
        "patient_id": pseudonym,
        "image": f"images/{nodule_id}.nii.gz",
        "label": int(labeled.is_cancer),
        "upper_lobe": nodule.location and nodule.location.upper_lobe,
    }
