"""Applies a radiologist's edit to a nodule's mask. It needs only the retained patches."""

from collections.abc import Sequence
from dataclasses import dataclass

from agent.db.event_types import EditedMask, MaskCorrection, MaskEditOperation
from agent.reporting.images.captures import PixelSource
from cadcore.errors import InputError
from cadcore.findings import ImagePlane, Nodule
from cadcore.imaging.geometry import Point, Volume
from cadcore.segmentation import mask_editing

_PLANE_NORMALS = {"axial": (0, 0, 1), "coronal": (0, 1, 0), "sagittal": (1, 0, 0)}


@dataclass(frozen=True)
class MaskEditRequest:
    """A mask edit as the viewer submits it, with `points` in patient millimetres."""

    operation: MaskEditOperation
    # The two ends of a line for "cut" and "split", or a polygon for "redraw".
    points: Sequence[Point] = ()
    plane: ImagePlane = "axial"
    # The second nodule, for "join".
    join_target: Nodule | None = None


def apply_mask_edit(
    nodule: Nodule, request: MaskEditRequest, pixel_source: PixelSource
) -> MaskCorrection:
    """Return the event payload that holds the masks of `nodule` after `request`."""
    masks = _compute_edited_masks(nodule, request, pixel_source)
    position = nodule.history[-1].position_mm
    edited_masks = [
        # A nodule is identified by its position, which is kept if the new mask contains it.
        EditedMask(
            position_mm=position
            if position and not mask.compute_distance(position)
            else mask_editing.find_deepest_position(mask),
            mask=mask,
        )
        for mask in masks
    ]
    return MaskCorrection(
        tracking_uid=nodule.tracking_uid,
        operation=request.operation,
        parts=tuple(edited_masks),
        is_separate=nodule.is_separate or request.operation in ("split", "join"),
    )


def _compute_edited_masks(
    nodule: Nodule, request: MaskEditRequest, pixel_source: PixelSource
) -> list[Volume]:
    if (mask := nodule.mask) is None:
        raise InputError(f"nodule {nodule.number} has no outline on this scan")
    operation, join_target = request.operation, request.join_target
    if operation == "join":
        if not (join_target and join_target.mask) or join_target.number == nodule.number:
            raise InputError(
                f"nodule {nodule.number} can only be joined to another outlined nodule of this scan"
            )
        return [mask_editing.merge_masks(mask, join_target.mask)]
    if operation in ("tighter", "looser"):
        if (patch := pixel_source(nodule.history[-1].study_uid, nodule.position_mm)) is None:
            raise InputError(f"the images of nodule {nodule.number} are no longer stored")
        edit_mask = (
            mask_editing.tighten_mask if operation == "tighter" else mask_editing.loosen_mask
        )
        return [edit_mask(patch, mask)]
    if len(request.points) < 2:
        raise InputError(
            f"{operation!r} needs at least 2 points, got {len(request.points)}; draw on the image first"
        )
    if operation == "redraw":
        if request.plane != "axial":
            raise InputError(
                f"an outline is redrawn on an axial slice, got plane={request.plane!r}"
            )
        return [mask_editing.replace_slice_contour(mask, request.points)]
    masks = mask_editing.split_mask(mask, request.points, _PLANE_NORMALS[request.plane])
    return masks if operation == "split" else masks[:1]
