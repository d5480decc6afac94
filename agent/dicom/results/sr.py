"""The TID 1500 measurement report.

OHIF cannot open a volumetric group alone. It needs a planar group with a circle and the same
Tracking UID, and then shows the numbers of both on that circle.
"""

from collections.abc import Iterable

import highdicom as hd
from highdicom.sr import ContentItem
from pydicom import Dataset, uid
from pydicom.sr.coding import Code

from agent import PRODUCT
from agent.dicom.results import codes, content
from agent.dicom.results.content import (
    CONTAINS,
    CONTEXT,
    MODIFIER,
    make_code_item,
    make_container,
    make_num_item,
)
from agent.dicom.results.document import build_sr_document
from agent.dicom.results.source_images import ResultContext, make_evidence_dataset
from agent.reporting.text.findings import (
    format_date,
    format_management,
    list_nodule_lines,
    list_remarks,
)
from agent.reporting.text.reason_messages import TERMS, format_reason
from agent.reporting.text.report import format_report
from cadcore.analysis.observations import derive_uid
from cadcore.findings import Emphysema, Nodule, Technique, Timepoint

_GROUP = codes.make_dcm_code(125007, "Measurement Group")


def build_sr(context: ResultContext, seg: Dataset | None) -> hd.SOPClass:
    """Return the report. Without `seg`, for a destination that gets none, planar groups hold the values."""
    findings = context.findings
    segments = (
        {
            nodule.number: segment_number
            for segment_number, (nodule, _) in enumerate(context.segmented_nodules, 1)
        }
        if seg
        else {}
    )
    groups, evidence = [], [seg] if seg else []
    for nodule in findings.nodules:
        details = _build_details(context, nodule)
        if seg and nodule.number in segments:
            groups.append(
                _build_measurement_group(
                    context,
                    nodule,
                    _build_segment_reference(seg, segments[nodule.number], context),
                    details,
                    1411,
                )
            )
            details = []
        groups.append(
            _build_measurement_group(
                context, nodule, [_build_circle(context, nodule)], details, 1410
            )
        )
        evidence.append(make_evidence_dataset(context.locate_position(nodule.position_mm)[0]))
        evidence += [
            make_evidence_dataset(
                context.locate_position(timepoint.position_mm, timepoint.study_uid)[0]
            )
            for timepoint in nodule.history[:-1]
            if timepoint.position_mm and timepoint.study_uid in context.stacks
        ]
    algorithm = content.make_algorithm_items(MODIFIER, findings.models)
    root = make_container(
        codes.make_dcm_code(126000, "Imaging Measurement Report"),
        [
            content.make_language_item(),
            make_code_item(
                codes.make_dcm_code(121005, "Observer Type"),
                codes.make_dcm_code(121007, "Device"),
                CONTEXT,
            ),
            content.make_uid_item(
                codes.make_dcm_code(121012, "Device Observer UID"), derive_uid(PRODUCT), CONTEXT
            ),
            content.make_text_item(
                codes.make_dcm_code(121013, "Device Observer Name"), PRODUCT, CONTEXT
            ),
            content.make_text_item(
                codes.make_dcm_code(121014, "Device Observer Manufacturer"), PRODUCT, CONTEXT
            ),
            content.make_text_item(
                codes.make_dcm_code(121015, "Device Observer Model Name"), PRODUCT, CONTEXT
            ),
            make_code_item(
                codes.make_dcm_code(121058, "Procedure reported"), codes.CT_PROCEDURE, MODIFIER
            ),
            make_container(
                codes.make_dcm_code(126010, "Imaging Measurements"), [*algorithm, *groups]
            ),
            make_container(codes.EVALUATIONS, _build_evaluations(context)),
            *([_build_lung_density(findings.emphysema)] if findings.emphysema else []),
            *([_build_technique(findings.technique)] if findings.technique else []),
            *(
                content.make_uid_item(codes.PRIOR_STUDY, prior.study_uid)
                for prior in findings.priors
                if not prior.unusable
            ),
        ],
        relation=None,
        template=1500,
    )
    return build_sr_document(context, uid.Comprehensive3DSRStorage, root, evidence, "report", 0)


def _build_evaluations(context: ResultContext) -> list[ContentItem]:
    findings, items = context.findings, []
    if findings.exam_probability:
        items.append(
            make_num_item(codes.EXAM_PROBABILITY, 100 * findings.exam_probability, codes.PERCENT)
        )
    if recommendation := findings.headline:
        if recommendation.category:
            names = recommendation.category, *recommendation.modifiers
            items += [make_code_item(codes.LUNG_RADS, codes.CATEGORIES[name]) for name in names]
        items.append(content.make_text_item(codes.GUIDELINE, TERMS[recommendation.guideline]))
        items.append(content.make_text_item(codes.FOLLOW_UP, format_management(findings)))
    return [
        *items,
        content.make_text_item(codes.SUMMARY, format_report(findings)),
        content.make_text_item(codes.REMARKS, "\n".join(list_remarks(findings))),
    ]


def _build_lung_density(emphysema: Emphysema) -> ContentItem:
    items = [make_num_item(codes.SLICE_THICKNESS, emphysema.slice_mm, codes.MM)]
    if emphysema.kernel:
        items.append(content.make_text_item(codes.KERNEL, emphysema.kernel))
    if emphysema.grade:
        items.append(make_code_item(codes.EMPHYSEMA, codes.make_enum_code(emphysema.grade)))
    for name, region in emphysema.regions.items():
        measures = [
            make_code_item(codes.LUNG_REGION, codes.make_enum_code(name)),
            make_num_item(codes.LAA_950, region.laa950_percent, codes.PERCENT),
            make_num_item(codes.PERC_15, region.perc15_hu, codes.HU),
        ]
        items.append(make_container(codes.LUNG_REGION, measures))
    return make_container(codes.LUNG_DENSITY, items)


def _build_technique(technique: Technique) -> ContentItem:
    numbers = (
        (codes.CTDI_VOL, technique.ctdi_vol_mgy, codes.MGY),
        (codes.KVP, technique.kvp, codes.KV),
        (codes.SLICE_THICKNESS, technique.slice_mm, codes.MM),
    )
    departures = [
        content.make_text_item(codes.DEPARTURE, format_reason(departure))
        for departure in technique.departures
    ]
    return make_container(codes.TECHNIQUE, [*_make_known_num_items(numbers), *departures])


def _make_known_num_items(numbers: Iterable[tuple[Code, float | None, Code]]) -> list[ContentItem]:
    return [make_num_item(name, value, unit) for name, value, unit in numbers if value is not None]


def _build_measurement_group(
    context: ResultContext,
    nodule: Nodule,
    region: list[ContentItem],
    details: list[ContentItem],
    template: int,
) -> ContentItem:
    site, side = codes.LUNG, []
    if nodule.location:
        lobe = nodule.location.lobe
        site = codes.LOBES[lobe.split("_")[1]] if lobe else site
        side = [make_code_item(codes.LATERALITY, codes.SIDES[nodule.location.side], MODIFIER)]
    return make_container(
        _GROUP,
        [
            *content.make_tracking_items(nodule.number, nodule.tracking_uid),
            make_code_item(
                codes.make_dcm_code(121071, "Finding"),
                codes.OPACITY if nodule.is_opacity else codes.NODULE,
            ),
            content.make_text_item(
                codes.TIME_POINT, format_date(context.findings.acquired), CONTEXT
            ),
            *region,
            make_code_item(codes.FINDING_SITE, site, MODIFIER, side),
            *details,
        ],
        template=template,
    )


def _build_segment_reference(
    seg: Dataset, segment_number: int, context: ResultContext
) -> list[ContentItem]:
    series = codes.make_dcm_code(121232, "Source series for segmentation")
    return [
        hd.sr.ImageContentItem(
            codes.make_dcm_code(121191, "Referenced Segment"),
            seg.SOPClassUID,
            seg.SOPInstanceUID,
            referenced_segment_numbers=segment_number,
            relationship_type=CONTAINS,
        ),
        content.make_uid_item(series, context.series.series_uid),
    ]


def _build_circle(context: ResultContext, nodule: Nodule) -> ContentItem:
    slice_ref, (column, row) = context.locate_position(nodule.position_mm)
    long_axis = nodule.measurement.long_axis_mm if nodule.measurement else 6
    radius = (long_axis / 2 + 2) / context.stack.grid.spacing[2]
    edge = column + radius if column < context.series.columns / 2 else column - radius
    name = codes.make_dcm_code(111030, "Image Region")
    return content.make_scoord_item(name, "CIRCLE", (column, row, edge, row), slice_ref, CONTAINS)


def _build_details(context: ResultContext, nodule: Nodule) -> list[ContentItem]:
    if nodule.is_opacity and nodule.measurement:
        return [
            make_num_item(codes.LONG_AXIS, nodule.measurement.long_axis_mm, codes.MM),
            make_code_item(codes.SOURCE, codes.make_enum_code(nodule.source)),
            content.make_text_item(codes.COMMENT, "\n".join(list_nodule_lines(nodule))),
        ]
    items = []
    if risk := nodule.risk:
        items.append(make_num_item(codes.PROBABILITY, 100 * risk.probability, codes.PERCENT))
        if risk.five_year_probability:
            items.append(
                make_num_item(codes.FIVE_YEARS, 100 * risk.five_year_probability, codes.PERCENT)
            )
        items.append(make_num_item(codes.BROCK, 100 * risk.brock, codes.PERCENT))
    if measurement := nodule.measurement:
        items += [
            make_num_item(codes.VOLUME, measurement.volume_mm3, codes.MM3),
            make_num_item(codes.DIAMETER, measurement.mean_diameter_mm, codes.MM),
            make_num_item(codes.LONG_AXIS, measurement.long_axis_mm, codes.MM),
            make_num_item(codes.SHORT_AXIS, measurement.short_axis_mm, codes.MM),
            make_num_item(codes.MASS, measurement.mass_mg, codes.MG),
            make_num_item(codes.ATTENUATION, measurement.mean_hu, codes.HU),
        ]
        if nodule.type == "part_solid":
            items.append(make_num_item(codes.SOLID_CORE, measurement.solid_core_mm, codes.MM))
        lengths: dict[Code, float | None] = {}
        if cavity := measurement.cavity:
            lengths |= {codes.WALL: cavity.wall_mm, codes.MURAL_NODULE: cavity.mural_nodule_mm}
        if location := nodule.location:
            lengths |= {
                codes.PLEURA_DISTANCE: location.pleura_mm,
                codes.FISSURE_DISTANCE: location.fissure_mm,
            }
        items += _make_known_num_items((name, length, codes.MM) for name, length in lengths.items())
        if measurement.calcification != "none":
            items.append(
                make_code_item(codes.CALCIFICATION, codes.make_enum_code(measurement.calcification))
            )
    if nodule.outline_confidence and not nodule.drawn_by_reader:
        items.append(
            make_num_item(codes.OUTLINE_CONFIDENCE, nodule.outline_confidence, codes.NO_UNITS)
        )
    if growth := nodule.growth:
        if not growth.is_volume_estimated:
            items.append(make_num_item(codes.VOLUME_CHANGE, growth.volume_percent, codes.PERCENT))
        items.append(make_num_item(codes.DIAMETER_CHANGE, growth.diameter_mm, codes.MM))
        if growth.doubling_time_days:
            items.append(make_num_item(codes.DOUBLING_TIME, growth.doubling_time_days, codes.DAYS))
    items.append(make_code_item(codes.TYPE, codes.TYPES[nodule.type]))
    if nodule.triage:
        items.append(make_code_item(codes.TRIAGE, codes.make_enum_code(nodule.triage)))
    if nodule.category:
        items.append(make_code_item(codes.LUNG_RADS, codes.CATEGORIES[nodule.category]))
    items += [
        make_code_item(codes.CHANGE, codes.make_enum_code(nodule.change)),
        make_code_item(codes.SOURCE, codes.make_enum_code(nodule.source)),
    ]
    ratings = [
        f"{name.capitalize()} {characteristic.rating} of 5: {characteristic.rule}."
        for name, characteristic in nodule.characteristics.items()
    ]
    items.append(
        content.make_text_item(codes.COMMENT, "\n".join([*list_nodule_lines(nodule), *ratings]))
    )
    return items + [_build_prior_timepoint(context, timepoint) for timepoint in nodule.history[:-1]]


def _build_prior_timepoint(context: ResultContext, timepoint: Timepoint) -> ContentItem:
    """Return a nested container with private codes, so that no viewer shows a prior size as current."""
    items = [
        content.make_text_item(codes.TIME_POINT, format_date(timepoint.acquired), CONTEXT),
        make_code_item(codes.PRESENCE, codes.make_enum_code(timepoint.presence)),
    ]
    if timepoint.measurement:
        items.append(
            make_num_item(codes.EARLIER_VOLUME, timepoint.measurement.volume_mm3, codes.MM3)
        )
        items.append(
            make_num_item(codes.EARLIER_DIAMETER, timepoint.measurement.mean_diameter_mm, codes.MM)
        )
    if timepoint.position_mm and timepoint.study_uid in context.stacks:
        items.append(
            content.make_image_item(
                context.locate_position(timepoint.position_mm, timepoint.study_uid)[0], CONTAINS
            )
        )
    return make_container(codes.EARLIER, items)
