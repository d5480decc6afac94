"""The Chest CAD SR (TID 4100), for a PACS that overlays CAD results. Its item order is significant."""

from collections.abc import Sequence

import highdicom as hd
from pydicom import uid
from pydicom.sr.coding import Code

from agent import PRODUCT
from agent.dicom.results import codes, content
from agent.dicom.results.codes import make_dcm_code
from agent.dicom.results.content import CONTEXT, MODIFIER, make_code_item, make_container
from agent.dicom.results.document import build_sr_document
from agent.dicom.results.gsps import find_slice_contours
from agent.dicom.results.source_images import ResultContext, make_evidence_dataset
from cadcore.findings import Nodule
from cadcore.imaging.geometry import Volume

_PROPERTY = "HAS PROPERTIES"
_INFERRED = "INFERRED FROM"
_DESCRIPTION = make_dcm_code(111058, "Selected Region Description")
_ORIGINS = {
    "reader": "Marked by a reader, and measured by the algorithm",
    "prior": "Marked by a reader on an earlier scan, and followed by the algorithm",
    "finder": "Detected by {}, and not confirmed by a reader",
}
# The codes of the summary, its success and failure headings, the step performed and its type.
_DETECTIONS = (
    make_dcm_code(111064, "Summary of Detections"),
    make_dcm_code(111063, "Successful Detections"),
    make_dcm_code(111025, "Failed Detections"),
    make_dcm_code(111022, "Detection Performed"),
    codes.NODULE,
)
_ANALYSES = (
    make_dcm_code(111065, "Summary of Analyses"),
    make_dcm_code(111062, "Successful Analyses"),
    make_dcm_code(111024, "Failed Analyses"),
    make_dcm_code(111004, "Analysis Performed"),
    codes.make_private_code("MEASURE", "Nodule measurement"),
)
# By whether any succeeded, and whether any failed.
_STATUSES = {
    (True, False): make_dcm_code(111222, "Succeeded"),
    (True, True): make_dcm_code(111223, "Partially Succeeded"),
    (False, True): make_dcm_code(111224, "Failed"),
    (False, False): make_dcm_code(111225, "Not Attempted"),
}


def build_cad_sr(context: ResultContext) -> hd.SOPClass:
    """Return the Chest CAD SR, with one Single Image Finding for each segmented nodule."""
    finding_items = [
        _build_finding(context, nodule, mask) for nodule, mask in context.segmented_nodules
    ]
    outcome = make_dcm_code(111242, "All algorithms succeeded; with findings")
    if not finding_items:
        outcome = make_dcm_code(111241, "All algorithms succeeded; without findings")
    has_unprocessed = any(annotation.could_be_nodule for annotation in context.findings.unanalysed)
    if has_unprocessed:
        ending = "with findings" if finding_items else "without findings"
        outcome = make_dcm_code(
            111244 if finding_items else 111243, f"Not all algorithms succeeded; {ending}"
        )
    if context.findings.refusal:
        outcome = make_dcm_code(111245, "No algorithms succeeded; without findings")
    has_detector = "finder" in context.findings.models
    is_refused = bool(context.findings.refusal)
    root = make_container(
        make_dcm_code(112000, "Chest CAD Report"),
        [
            content.make_language_item(),
            make_code_item(
                make_dcm_code(111017, "CAD Processing and Findings Summary"),
                outcome,
                children=finding_items,
            ),
            _build_summary(context, _DETECTIONS, succeeded=has_detector, failed=False),
            _build_summary(
                context,
                _ANALYSES,
                succeeded=bool(finding_items),
                failed=has_unprocessed or is_refused,
            ),
        ],
        relation=None,
        template=4100,
    )
    evidence = [
        make_evidence_dataset(context.locate_position(nodule.position_mm)[0])
        for nodule, _ in context.segmented_nodules
    ]
    return build_sr_document(context, uid.ChestCADSRStorage, root, evidence, "CAD marks", 4)


def _build_summary(
    context: ResultContext, summary_codes: Sequence[Code], succeeded: bool, failed: bool
) -> hd.sr.ContentItem:
    title, successes, failures, performed, step_type = summary_codes

    def build_step_list(heading: Code) -> hd.sr.ContentItem:
        series = content.make_uid_item(
            make_dcm_code(112002, "Series Instance UID"), context.series.series_uid, _PROPERTY
        )
        step = make_code_item(
            performed, step_type, children=[*content.make_algorithm_items(_PROPERTY, {}), series]
        )
        return make_container(heading, [step], _INFERRED)

    headings = [successes] if succeeded else []
    if failed:
        headings.append(failures)
    return make_code_item(
        title, _STATUSES[succeeded, failed], children=map(build_step_list, headings)
    )


def _build_finding(context: ResultContext, nodule: Nodule, mask: Volume) -> hd.sr.ContentItem:
    slice_ref, centre = context.locate_position(nodule.position_mm)
    required = make_dcm_code(
        111150, "Presentation Required: Rendering device is expected to present"
    )
    modifier = make_code_item(
        make_dcm_code(112024, "Single Image Finding Modifier"), codes.NODULE, MODIFIER
    )
    items = [
        *([] if nodule.is_opacity else [modifier]),
        make_code_item(make_dcm_code(111056, "Rendering Intent"), required, MODIFIER),
        *content.make_tracking_items(nodule.number, nodule.tracking_uid),
        *content.make_algorithm_items(CONTEXT, context.findings.models),
        content.make_text_item(
            _DESCRIPTION, _ORIGINS[nodule.source].format(nodule.found_by or PRODUCT), _PROPERTY
        ),
        content.make_scoord_item(
            make_dcm_code(111010, "Center"), "POINT", centre, slice_ref, _PROPERTY
        ),
    ]
    contours = find_slice_contours(context.stack, mask).get(
        context.stack.grid.find_nearest_index(nodule.position_mm)[0]
    )
    if contours:
        longest = max(contours, key=len).ravel()
        items.append(
            content.make_scoord_item(
                make_dcm_code(111041, "Outline"), "POLYLINE", longest, slice_ref, _PROPERTY
            )
        )
    if nodule.measurement and not nodule.is_opacity:
        items.append(
            content.make_num_item(
                codes.DIAMETER, nodule.measurement.mean_diameter_mm, codes.MM, _PROPERTY
            )
        )
        items.append(
            content.make_num_item(codes.VOLUME, nodule.measurement.volume_mm3, codes.MM3, _PROPERTY)
        )
    return make_code_item(
        make_dcm_code(111059, "Single Image Finding"), codes.OPACITY, _INFERRED, items
    )
