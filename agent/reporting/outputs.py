"""Names the result objects of a revision, for the outputs that its destinations request."""

from collections.abc import Collection

from agent.config import Output, is_output_requested
from cadcore.findings import Findings, Nodule
from cadcore.guidelines.rules import rank_category

_DOCUMENT_NAMES = ("sr", "sr_planar", "cad_sr")
# These exist only if a nodule has a mask.
_MASK_OBJECT_NAMES = ("seg", "gsps")
# Glob patterns for the names of secondary captures, and of all DICOM objects of a first revision.
IMAGE_NAME_PATTERNS = ("summary", "capture-[0-9]*", "minor_capture-[0-9]*")
DICOM_NAME_PATTERNS = (*_DOCUMENT_NAMES, *_MASK_OBJECT_NAMES, *IMAGE_NAME_PATTERNS)


def get_capture_name(nodule: Nodule) -> str:
    """Return the name of a nodule's capture: `minor_capture-N` below Lung-RADS 3 or at low risk."""
    is_positive = (
        rank_category(nodule.lung_rads) >= rank_category("3")
        if nodule.lung_rads
        else nodule.triage != "low_risk"
    )
    return f"{'capture' if is_positive else 'minor_capture'}-{nodule.number}"


def list_object_names(
    findings: Findings, destinations: Collection[Collection[Output]], has_predecessors: bool = False
) -> set[str]:
    """Return the names of a revision's objects that any of `destinations` requests.

    With `has_predecessors`, they may include a rejection note. The PDF has a job of its own.
    """
    segmented = [nodule for nodule in findings.nodules if nodule.mask]
    names = [*_DOCUMENT_NAMES, "summary", "oru", *map(get_capture_name, segmented)]
    if segmented:
        names += _MASK_OBJECT_NAMES
    if has_predecessors:
        names.append("rejection_note")
    return {
        name
        for name in names
        if any(is_output_requested(name, outputs) for outputs in destinations)
    }
