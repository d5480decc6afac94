"""The presentation state: contours and labels for viewers that show no SEG or SR."""

import highdicom as hd
import numpy as np
from skimage import measure

from agent.dicom.results.source_images import ResultContext, SanitizedSourceImages, add_equipment
from agent.dicom.stack import Stack
from agent.reporting.images.canvas import LUNG_WINDOW
from agent.reporting.text.findings import TRIAGE_NAMES, format_nodule_name, format_percent
from cadcore.base_model import Array
from cadcore.findings import Nodule
from cadcore.imaging.geometry import Volume


def find_slice_contours(stack: Stack, mask: Volume) -> dict[int, list[Array]]:
    """Return the closed contours of `mask` in graphic coordinates, by slice index in `stack`."""
    first_index, *corner = stack.grid.find_nearest_index(mask.grid.origin)
    return {
        first_index + offset: [
            (contour + corner - 0.5)[:, ::-1]
            for contour in measure.find_contours(np.pad(mask_slice, 1), 0.5)
        ]
        for offset, mask_slice in enumerate(mask.voxels)
        if mask_slice.any()
    }


def build_gsps(context: ResultContext) -> hd.pr.GrayscaleSoftcopyPresentationState:
    """Return a presentation state with the contours and the label of each segmented nodule."""
    nodule_contours = [
        (nodule, find_slice_contours(context.stack, mask))
        for nodule, mask in context.segmented_nodules
    ]
    sources = SanitizedSourceImages(
        context.stack, sorted({index for _, contours in nodule_contours for index in contours})
    )
    layer = hd.pr.GraphicLayer(
        "NODULES", 1, display_color=hd.color.CIELabColor.from_rgb(0, 214, 170)
    )
    annotations = [
        hd.pr.GraphicAnnotation(
            [sources.images[index]],
            layer,
            graphic_objects=[
                hd.pr.GraphicObject("POLYLINE", contour, "PIXEL") for contour in contours
            ],
            text_objects=[_make_label(nodule, np.vstack(contours))],
        )
        for nodule, by_slice in nodule_contours
        for index, contours in by_slice.items()
    ]
    state = hd.pr.GrayscaleSoftcopyPresentationState(
        referenced_images=list(sources.images.values()),
        content_label="NODULES",
        graphic_annotations=annotations,
        graphic_layers=[layer],
        voi_lut_transformations=[hd.pr.SoftcopyVOILUTTransformation(*LUNG_WINDOW)],
        **context.make_series_arguments("marks", 3),
    )
    state.BodyPartExamined = "CHEST"
    sources.restore_frame_references(state)
    add_equipment(state, context.findings.models)
    return state


def _make_label(nodule: Nodule, points: Array) -> hd.pr.TextObject:
    parts = [format_nodule_name(nodule)]
    if nodule.measurement:
        parts.append(f"{nodule.measurement.mean_diameter_mm:.1f} mm")
    if nodule.risk and nodule.triage:
        parts += [
            format_percent(nodule.risk.probability),
            TRIAGE_NAMES[nodule.triage],
        ]
    anchor = float(points[:, 0].max()), float(points[:, 1].min())
    return hd.pr.TextObject(
        ", ".join(parts), "PIXEL", anchor_point=anchor, anchor_point_visible=False
    )
