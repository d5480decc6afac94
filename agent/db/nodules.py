"""Stores and loads a patient's nodules and their observations."""

import json
from collections.abc import Collection, Sequence

from sqlalchemy import select
from sqlalchemy.orm import Session, joinedload, undefer

from agent.db.event_log import EventLog
from agent.db.event_types import NoduleDecided
from agent.db.json_schemas import VersionedSchema
from agent.db.models import NoduleRow, ObservationRow, Study
from cadcore.analysis.observations import (
    KnownNodule,
    NumberedNodule,
    Observation,
    ObservedNodule,
    assign_nodule_numbers,
)

OBSERVATION_SCHEMA: VersionedSchema[Observation] = VersionedSchema(Observation)
# The fields that are columns of the row are excluded from its `details` JSON.
_SIZES = (
    *("volume_mm3", "mass_mg", "long_axis_mm", "short_axis_mm"),
    *("mean_diameter_mm", "solid_core_mm", "mean_hu"),
)
_IN_COLUMNS = {
    **dict.fromkeys(("study_uid", "made_by", "presence", "position_mm"), True),
    "segmentation": {"measurement": set(_SIZES)},
}


def get_patient_nodules(session: Session, patient_id: int) -> list[NoduleRow]:
    """Return the patient's nodules in order of their numbers."""
    query = select(NoduleRow).filter_by(patient_id=patient_id).order_by(NoduleRow.number)
    return list(session.scalars(query))


def _get_patient_observations(session: Session, patient_id: int) -> Sequence[ObservationRow]:
    query = select(ObservationRow).join(NoduleRow).where(NoduleRow.patient_id == patient_id)
    return session.scalars(query.order_by(ObservationRow.id)).all()


def _get_study_uids(session: Session, patient_id: int) -> dict[int, str]:
    return dict(session.execute(select(Study.id, Study.uid).filter_by(patient_id=patient_id)).all())


def load_known_nodules(session: Session, patient_id: int, log: EventLog) -> list[KnownNodule]:
    """Return the patient's nodules with their positions, and the decisions in `log`."""
    uids = _get_study_uids(session, patient_id)
    rows = _get_patient_observations(session, patient_id)
    # Of several positions on one scan the last one wins: that measured for the study itself.
    rows = sorted(rows, key=lambda row: (not row.withdrawn, row.study_id == row.measured_for_id))
    known = []
    for nodule in get_patient_nodules(session, patient_id):
        nodule_rows = [row for row in rows if row.nodule_id == nodule.id]
        decisions = [
            (event.study_id or 0, decision.verdict)
            for event, decision in log.iter_events(NoduleDecided)
            if decision.tracking_uid == nodule.tracking_uid
        ]
        known.append(
            KnownNodule(
                tracking_uid=nodule.tracking_uid,
                number=nodule.number,
                positions={
                    uids[row.study_id]: row.position_mm
                    for row in nodule_rows
                    if row.presence == "present"
                },
                reported_in=frozenset(
                    uids[row.measured_for_id] for row in nodule_rows if not row.withdrawn
                ),
                decided_in=frozenset(uids[study_id] for study_id, _ in decisions),
                accepted=bool(decisions) and decisions[-1][1] == "accept",
            )
        )
    return known


def store_observations(session: Session, study: Study, observed: Sequence[ObservedNodule]) -> None:
    """Replace the observations measured for `study`, and assign numbers to new nodules."""
    rows = {row.tracking_uid: row for row in get_patient_nodules(session, study.patient_id)}
    known = [KnownNodule(tracking_uid=uid, number=row.number) for uid, row in rows.items()]
    nodules = assign_nodule_numbers(observed, known)
    remeasured = {nodule.tracking_uid for nodule in nodules}
    for previous_row in session.scalars(select(ObservationRow).filter_by(measured_for_id=study.id)):
        if previous_row.nodule.tracking_uid in remeasured:
            session.delete(previous_row)
        else:
            previous_row.withdrawn = True
    study_ids = {
        uid: study_id for study_id, uid in _get_study_uids(session, study.patient_id).items()
    }
    for nodule in nodules:
        row = rows.get(nodule.tracking_uid) or NoduleRow(
            patient_id=study.patient_id, tracking_uid=nodule.tracking_uid, number=nodule.number
        )
        session.add_all(
            ObservationRow(
                nodule=row,
                study_id=study_ids[observation.study_uid],
                measured_for_id=study.id,
                model_identity=observation.made_by,
                presence=observation.presence,
                alias_uids=list(nodule.tracking_uids[1:]),
                details=OBSERVATION_SCHEMA.dump(observation, exclude=_IN_COLUMNS),
                **dict(zip("xyz", observation.position_mm, strict=True)),
                **{
                    name: getattr(observation.segmentation.measurement, name)
                    for name in _SIZES
                    if observation.segmentation
                },
            )
            for observation in nodule.observations
        )


def load_observed_nodules(session: Session, study: Study) -> list[NumberedNodule]:
    """Return the nodules last measured for `study`, with their observations on every scan."""
    query = select(ObservationRow).filter_by(measured_for_id=study.id, withdrawn=False)
    query = query.options(undefer(ObservationRow.details), joinedload(ObservationRow.nodule))
    uids = _get_study_uids(session, study.patient_id)
    by_nodule: dict[NoduleRow, list[ObservationRow]] = {}
    for row in session.scalars(query.order_by(ObservationRow.id)):
        by_nodule.setdefault(row.nodule, []).append(row)
    return [
        NumberedNodule(
            tracking_uids=(nodule.tracking_uid, *rows[0].alias_uids),
            number=nodule.number,
            observations=tuple(_load_observation(row, uids[row.study_id]) for row in rows),
        )
        for nodule, rows in by_nodule.items()
    ]


def _load_observation(row: ObservationRow, study_uid: str) -> Observation:
    assert row.details is not None
    fields = OBSERVATION_SCHEMA.load_raw(row.details)
    # The keys are those of the stored JSON.
    fields |= {
        "made_by": row.model_identity,
        "presence": row.presence,
        "position_mm": row.position_mm,
    }
    if fields["assessment"]:
        fields["assessment"]["measurement"] |= {name: getattr(row, name) for name in _SIZES}
    return Observation.model_validate_json(json.dumps(fields | {"study_uid": study_uid}))


def find_observing_study_ids(session: Session, patient_id: int, tracking_uid: str) -> set[int]:
    """Return the IDs of the studies whose measurement includes the nodule `tracking_uid`."""
    query = select(ObservationRow.measured_for_id).filter_by(withdrawn=False).join(NoduleRow)
    return set(session.scalars(query.filter_by(patient_id=patient_id, tracking_uid=tracking_uid)))


def move_nodules(
    session: Session, source_id: int, target_id: int, study_ids: Collection[int]
) -> None:
    """Move the observations of `study_ids` to another patient.

    Observations that compare studies of the two patients are deleted.
    """
    target_nodules = {row.tracking_uid: row for row in get_patient_nodules(session, target_id)}
    rows = _get_patient_observations(session, source_id)
    for nodule in get_patient_nodules(session, source_id):
        moved_rows, has_remaining_rows = [], False
        for row in (row for row in rows if row.nodule_id == nodule.id):
            are_moved = {row.study_id in study_ids, row.measured_for_id in study_ids}
            has_remaining_rows |= are_moved == {False}
            if are_moved == {True}:
                moved_rows.append(row)
            elif len(are_moved) == 2:
                session.delete(row)
        # A nodule that still has observations in the source patient keeps its UID there.
        if moved_rows and not has_remaining_rows and nodule.tracking_uid not in target_nodules:
            number = 1 + max((existing.number for existing in target_nodules.values()), default=0)
            target_nodules[nodule.tracking_uid] = NoduleRow(
                patient_id=target_id, tracking_uid=nodule.tracking_uid, number=number
            )
            session.add(target_nodules[nodule.tracking_uid])
        for row in moved_rows:
            if nodule.tracking_uid in target_nodules:
                row.nodule = target_nodules[nodule.tracking_uid]
            else:
                session.delete(row)
