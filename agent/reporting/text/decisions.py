"""Formats a study's decisions as text, each named by its nodule or its image."""

from collections.abc import Mapping, Sequence

from agent.db import event_types
from agent.reporting.text import findings as findings_text
from agent.reporting.text import interpretations
from cadcore.analysis.observations import InstanceNumbers
from cadcore.findings import Nodule
from cadcore.imaging.geometry import Point

_VERDICT_TEXTS = {"accept": "accepted", "reject": "not a nodule", "treated": "treated"}
_MASK_EDIT_TEXTS: dict[event_types.MaskEditOperation, str] = {
    "tighter": "outline made tighter",
    "looser": "outline made looser",
    "cut": "a part cut off",
    "redraw": "a slice redrawn",
    "split": "split in two",
    "join": "joined with another",
}


def format_decision(
    payload: event_types.EventPayload,
    patient_id: int | None,
    nodule_numbers: Mapping[str, int],
    nodules: Sequence[Nodule],
    instance_numbers: InstanceNumbers | None,
) -> str:
    """Return the text of a decision that was recorded for the patient record `patient_id`.

    `nodule_numbers` maps the patient's tracking UIDs to their numbers. The study's `nodules` and
    `instance_numbers` are used to name a position.
    """
    nodule_number = nodule_numbers.get(getattr(payload, "tracking_uid", ""))
    nodule_name = "Another patient's nodule" if nodule_number is None else f"Nodule {nodule_number}"
    match payload:
        case event_types.NoduleDecided():
            return f"{nodule_name}: {_VERDICT_TEXTS[payload.verdict]}"
        case event_types.NoduleInterpreted():
            parts = (
                interpretations.format_reader_values(payload.values),
                interpretations.format_nodule_interpretation(payload.interpretation),
            )
            return f"{nodule_name}: {'; '.join(filter(None, parts)) or 'as measured'}"
        case event_types.MaskCorrection():
            return f"{nodule_name}: {_MASK_EDIT_TEXTS[payload.operation]}"
        case event_types.MatchCorrection():
            text = "not on one scan" if payload.positions[-1].absent else "match corrected"
            return f"{nodule_name}: {text}"
        case event_types.SeedAdded():
            verb = "Measured anyway" if payload.force else "Annotated"
            return f"{verb}: {_format_position(payload.position_mm, nodules, instance_numbers)}"
        case event_types.AnnotationDismissed():
            return f"Not a nodule: {_format_position(payload.position_mm, (), instance_numbers)}"
        case event_types.ExaminationInterpreted():
            text = interpretations.format_examination_interpretation(payload.interpretation)
            return f"Examination: {text or 'nothing to add'}"
        case event_types.SignOff():
            return f"Signed as Lung-RADS {payload.final}" if payload.final.category else "Signed"
        case event_types.PurposeSet():
            return f"Purpose: {payload.purpose}"
        case event_types.ScanDateSet():
            return f"Scanned on {payload.day}"
        case event_types.DifferentPatient():
            return f"Record #{payload.other_patient_id} is another patient"
    return f"Record #{patient_id} is this patient"


def _format_position(
    position: Point, nodules: Sequence[Nodule], instance_numbers: InstanceNumbers | None
) -> str:
    """Name the nodule within 2 mm of `position`, or else its side and image number."""
    for nodule in nodules:
        if nodule.mask and nodule.mask.compute_distance(position) <= 2:
            return findings_text.format_nodule_summary(nodule)
    if instance_numbers is None:
        return "a point"
    side = "left" if position[0] > instance_numbers.grid.centre[0] else "right"
    image_number = instance_numbers.get_image_number(position)
    return f"a point on the {side}" + (f", image {image_number}" if image_number else "")
