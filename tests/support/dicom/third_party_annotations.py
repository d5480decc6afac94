"""Annotations as other tools save them."""

import highdicom as hd
import numpy as np
from pydicom import uid

from agent.demo.synthetic_dicom import build_empty_instance
from agent.dicom.results import codes, content
from agent.dicom.results.content import make_dataset
from tests.support.dicom import third_party_sr


def make_reference(image):
    return make_dataset(
        ReferencedSOPClassUID=image.SOPClassUID, ReferencedSOPInstanceUID=image.SOPInstanceUID
    )


def make_gsps(image, graphics=(), texts=(), **attributes):
    state = build_empty_instance(image, uid.GrayscaleSoftcopyPresentationStateStorage, "PR")
    annotation = make_dataset(
        ReferencedImageSequence=[make_reference(image)],
        GraphicObjectSequence=list(graphics),
        TextObjectSequence=list(texts),
    )
    state.update(make_dataset(GraphicAnnotationSequence=[annotation], **attributes))
    return state


def make_graphic(kind, data, units="PIXEL"):
    return make_dataset(GraphicType=kind, GraphicData=list(data), GraphicAnnotationUnits=units)


def make_viewer_sr(
    image, graphic_type, data, tool="Length", label=None, tracking_uid=None, extra_items=()
):
    """Return an SR laid out as OHIF saves it: the coordinates are children of a NUM item."""
    image_item = third_party_sr.make_item(
        "IMAGE", None, "SELECTED FROM", ReferencedSOPSequence=[make_reference(image)]
    )
    coordinates = third_party_sr.make_item(
        "SCOORD", None, "INFERRED FROM", [image_item], GraphicType=graphic_type, GraphicData=data
    )
    items = [
        content.make_text_item(
            codes.make_dcm_code(112039, "Tracking Identifier"), f"Cornerstone3DTools@^0.1.0:{tool}"
        ),
        content.make_uid_item(
            codes.make_dcm_code(112040, "Tracking Unique Identifier"),
            tracking_uid or uid.generate_uid(),
        ),
        third_party_sr.make_item("NUM", codes.DIAMETER, third_party_sr.CONTAINS, [coordinates]),
        *([content.make_text_item(codes.COMMENT, label)] if label else []),
        *extra_items,
    ]
    dataset = build_empty_instance(image, uid.EnhancedSRStorage, "SR")
    dataset.update(
        third_party_sr.make_container(
            codes.make_dcm_code(126000, "Report"),
            [third_party_sr.make_container(codes.make_dcm_code(125007, "Group"), items)],
            None,
        )
    )
    return dataset


def make_segmentation(sources, voxels, kind="BINARY", labels=("Nodule",)):
    descriptions = [
        hd.seg.SegmentDescription(
            n, label, codes.ABNORMAL_STRUCTURE, codes.make_sct_code(85756007, "Tissue"), "MANUAL"
        )
        for n, label in enumerate(labels, 1)
    ]
    return hd.seg.Segmentation(
        sources,
        voxels,
        kind,
        descriptions,
        uid.generate_uid(),
        9,
        uid.generate_uid(),
        1,
        "Reader",
        "Tool",
        "1",
        "1",
    )


def get_slice_z(image):
    return float(image.ImagePositionPatient[2])


def make_contours(images, centre, diameter):
    """Yield the contours of a sphere, each with the image that it is drawn on."""
    angles = np.radians(np.arange(0, 360, 10))
    for image in images:
        if (squared := (diameter / 2) ** 2 - (get_slice_z(image) - centre[2]) ** 2) > 1:
            x, y = np.sqrt(squared) * np.array([np.cos(angles), np.sin(angles)])
            yield image, np.c_[centre[0] + x, centre[1] + y, np.full(len(x), get_slice_z(image))]


def make_structure_set(images, structures, kind="", **region):
    """Return an RTSTRUCT. `structures` maps each ROI Name to its contours."""
    structure_set = build_empty_instance(images[0], uid.RTStructureSetStorage, "RTSTRUCT")
    structure_set.StructureSetROISequence, structure_set.ROIContourSequence = [], []
    structure_set.RTROIObservationsSequence = []
    region["ReferencedFrameOfReferenceUID"] = images[0].FrameOfReferenceUID
    for roi_number, (name, contours) in enumerate(structures.items(), 1):
        shapes = [
            make_dataset(
                ContourImageSequence=[make_reference(image)],
                ContourGeometricType="CLOSED_PLANAR" if len(points) > 1 else "POINT",
                ContourData=np.round(points, 2).ravel().tolist(),
            )
            for image, points in contours
        ]
        roi_reference = {"ReferencedROINumber": roi_number}
        structure_set.StructureSetROISequence.append(
            make_dataset(ROINumber=roi_number, ROIName=name, **region)
        )
        structure_set.ROIContourSequence.append(
            make_dataset(ContourSequence=shapes, **roi_reference)
        )
        structure_set.RTROIObservationsSequence.append(
            make_dataset(RTROIInterpretedType=kind, **roi_reference)
        )
    return structure_set


def make_rejection_note(*objects):
    note = build_empty_instance(objects[0], uid.KeyObjectSelectionDocumentStorage, "KO")
    targets = [
        content.make_dataset(
            ReferencedSOPClassUID=dataset.SOPClassUID,
            ReferencedSOPInstanceUID=dataset.SOPInstanceUID,
        )
        for dataset in objects
    ]
    items = [
        third_party_sr.make_item(
            "COMPOSITE", None, third_party_sr.CONTAINS, ReferencedSOPSequence=[target]
        )
        for target in targets
    ]
    note.update(
        third_party_sr.make_container(
            codes.make_dcm_code(113001, "Rejected for Quality Reasons"), items, None
        )
    )
    return note
