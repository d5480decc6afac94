"""Renders the summary image of a study, and an image for each nodule."""

from collections.abc import Callable, Sequence

import numpy as np
from PIL import Image

from agent import PRODUCT
from agent.reporting.images.canvas import (
    FOREGROUND,
    LUNG_WINDOW,
    MUTED,
    PANEL,
    PLANES,
    SOFT_TISSUE_WINDOW,
    Canvas,
    get_nodule_colour,
    load_font,
    render_section,
)
from agent.reporting.text.findings import (
    format_date,
    format_extent,
    format_heading,
    format_management,
    format_model_basis,
    format_nodule_name,
    format_nodule_reasons,
    format_percent,
    format_probability,
    format_status,
)
from agent.reporting.text.report import (
    describe_nodule,
    format_location,
    format_sentence,
    format_type_and_size,
    is_minor_nodule,
    iter_further_findings,
    list_caveats,
)
from agent.reporting.trend_chart import build_volume_curve
from cadcore.anatomy.chest_anatomy import ChestAnatomy
from cadcore.findings import NOTICE, Findings, Nodule, Timepoint
from cadcore.guidelines.priority import sort_worst_first
from cadcore.imaging.geometry import Grid, Point, Volume

# Returns the pixels of a study around a position, or None if they are no longer stored.
PixelSource = Callable[[str, Point], Volume | None]

_WIDTH = 1400
_MARGIN = 30
_TILE = 208
_MAX_SUMMARY_ROWS = 4
_LARGE_TILE = 426
_TITLE_FONT_SIZE = 26


def get_field_of_view_mm(nodule: Nodule) -> float:
    """Return one width for all sections of `nodule`: twice its longest axis on any scan, at least 40."""
    lengths = [
        timepoint.measurement.long_axis_mm for timepoint in nodule.history if timepoint.measurement
    ]
    return max(40.0, 2 * max(lengths, default=0))


def render_thumbnail(
    nodule: Nodule, timepoint: Timepoint, read_pixels: PixelSource, size: int
) -> Image.Image | None:
    """Return an axial section of `nodule` at `timepoint`, `size` pixels wide, or None without pixels."""
    scan = (
        read_pixels(timepoint.study_uid, timepoint.position_mm) if timepoint.position_mm else None
    )
    if scan is None or timepoint.position_mm is None:
        return None
    colour = get_nodule_colour(nodule.number)
    return render_section(
        scan, timepoint.mask, timepoint.position_mm, get_field_of_view_mm(nodule), colour, size=size
    )


def _create_canvas_with_header(
    title: str, findings: Findings, revision: int, height: int
) -> Canvas:
    canvas = Canvas(_WIDTH, height)
    canvas.draw.rectangle([0, 0, _WIDTH, 62], PANEL)
    subtitle = "  ·  ".join(
        (
            PRODUCT,
            f"CT of {format_date(findings.acquired)}",
            f"revision {revision}, {format_status(findings)}",
        )
    )
    canvas.draw.text((_WIDTH - _MARGIN, 31), subtitle, MUTED, load_font(17), "rm")
    max_width = _WIDTH - 3 * _MARGIN - load_font(17).getlength(subtitle)
    font_size = _TITLE_FONT_SIZE
    while load_font(font_size, True).getlength(title) > max_width:
        font_size -= 1
    canvas.draw.text((_MARGIN, 31), title, FOREGROUND, load_font(font_size, True), "lm")
    return canvas


def render_summary_image(
    findings: Findings, anatomy: ChestAnatomy | None, read_pixels: PixelSource, revision: int
) -> Image.Image:
    """Return the study's summary: category, management, a lung projection and the worst nodules."""
    ordered = sort_worst_first(findings.nodules)
    listed = [
        nodule
        for nodule in ordered[:_MAX_SUMMARY_ROWS]
        if nodule is ordered[0] or not is_minor_nodule(nodule)
    ]
    unlisted = [nodule for nodule in ordered if nodule not in listed]
    notes = list_caveats(findings)
    canvas = _create_canvas_with_header(
        format_heading(findings),
        findings,
        revision,
        1500 + 70 * (len(notes) + len(unlisted)),
    )
    heading = format_management(findings) or findings.refusal or ""
    top = canvas.write_text(_MARGIN, 80, heading, 20, width=_WIDTH - 2 * _MARGIN) + 14
    bottom = (
        _draw_lung_projection(canvas, anatomy, ordered[::-1], _MARGIN, top, 366) if anatomy else top
    )
    y, left = top, 420
    for nodule in listed:
        canvas.draw.rounded_rectangle([left, y, _WIDTH - _MARGIN, y + 152], 8, PANEL)
        timepoint = nodule.history[-1].replace(mask=nodule.mask)
        if thumbnail := render_thumbnail(nodule, timepoint, read_pixels, 144):
            canvas.image.paste(thumbnail, (left + 4, int(y) + 4))
        x = left + 164
        text_y = canvas.write_text(
            x,
            y + 10,
            format_nodule_name(nodule),
            19,
            get_nodule_colour(nodule.number),
            bold=True,
        )
        text_y = canvas.write_text(
            x, text_y + 2, format_location(nodule, show_estimated=True).capitalize(), 17, width=575
        )
        canvas.write_text(
            x, text_y + 2, format_sentence(describe_nodule(nodule)), 16, MUTED, width=575
        )
        text_y = canvas.draw_badge(1180, y + 12, nodule.triage, 18)
        if nodule.risk:
            text_y = canvas.write_text(
                1180,
                text_y + 2,
                format_percent(nodule.risk.probability),
                28,
                bold=True,
            )
        if nodule.category:
            canvas.write_text(1180, text_y + 2, f"Lung-RADS {nodule.category}", 17)
        y += 162
    if unlisted:
        descriptions = "; ".join(
            f"{nodule.number}: {format_type_and_size(nodule)}" for nodule in unlisted
        )
        y = canvas.write_text(
            left,
            y + 4,
            f"Further nodules, all in the report. {descriptions}.",
            16,
            width=_WIDTH - _MARGIN - left,
        )
    y = max(y, bottom) + 14
    for remark in (*iter_further_findings(findings), *notes):
        y = canvas.write_text(_MARGIN, y + 3, remark, 15, MUTED, width=_WIDTH - 2 * _MARGIN)
    return canvas.crop_to_height(y + _MARGIN)


def _draw_lung_projection(
    canvas: Canvas,
    anatomy: ChestAnatomy,
    nodules: Sequence[Nodule],
    left: int,
    top: float,
    side: int,
) -> float:
    """Draw a frontal projection of the lungs with each nodule's number, and return the y below it."""
    lung_mask = anatomy.aerated_lung
    corners = lung_mask.grid.to_position(np.argwhere(lung_mask.voxels)[::11])
    centre = (corners.min(axis=0) + corners.max(axis=0)) / 2
    width, cells = 1.1 * float(np.ptp(corners, axis=0).max()), 90
    grid = Grid.from_centre(centre, (width / cells, width / 30, width / cells), (cells, 30, cells))
    depth = lung_mask.resample(grid, fill_value=0.0).sum(axis=1)[::-1]
    shade = np.sqrt(depth / max(depth.max(), 1))[..., None]
    projection = Image.fromarray((np.array(PANEL) + shade * (70, 82, 98)).astype(np.uint8))
    canvas.image.paste(projection.resize((side, side), Image.Resampling.BICUBIC), (left, int(top)))
    canvas.write_text(left + 8, top + 6, "R", 15, MUTED)
    canvas.write_text(left + side - 18, top + 6, "L", 15, MUTED)
    for nodule in nodules:
        across, _, up = (nodule.position_mm - centre) / width * side
        x, y = left + side / 2 + across, top + side / 2 - up
        canvas.draw.circle((x, y), 12, PANEL, get_nodule_colour(nodule.number), 2)
        canvas.draw.text((x, y), str(nodule.number), FOREGROUND, load_font(13, True), "mm")
    return top + side


def render_nodule_image(
    findings: Findings,
    nodule: Nodule,
    anatomy: ChestAnatomy | None,
    read_pixels: PixelSource,
    revision: int,
) -> Image.Image:
    """Return a nodule's sections, its comparison with a prior, its assessment and its volume chart."""
    canvas = _create_canvas_with_header(
        f"{format_nodule_name(nodule)}: {format_location(nodule, show_estimated=True)}",
        findings,
        revision,
        1500,
    )
    colour, width = get_nodule_colour(nodule.number), get_field_of_view_mm(nodule)
    current = nodule.history[-1].replace(
        mask=nodule.mask, measurement=nodule.measurement, position_mm=nodule.position_mm
    )
    main_plane = (
        current.measurement.calipers.plane
        if current.measurement and current.measurement.calipers
        else "axial"
    )

    def draw_tile(
        timepoint: Timepoint,
        title: str,
        corner: tuple[int, int],
        side: int,
        plane: str,
        window: tuple[int, int] = LUNG_WINDOW,
    ) -> None:
        canvas.write_text(
            corner[0],
            corner[1] - 26,
            title,
            17 if side > _TILE else 15,
            FOREGROUND if side > _TILE else MUTED,
        )
        if timepoint.position_mm and (
            scan := read_pixels(timepoint.study_uid, timepoint.position_mm)
        ):
            has_calipers = side > _TILE and not nodule.is_opacity
            calipers = (
                timepoint.measurement.calipers if timepoint.measurement and has_calipers else None
            )
            mask = timepoint.mask if window == LUNG_WINDOW else None
            visible_calipers = calipers if calipers and calipers.plane == plane else None
            view = render_section(
                scan,
                mask,
                timepoint.position_mm,
                width,
                colour,
                plane.capitalize(),
                side,
                visible_calipers,
                window,
            )
            canvas.image.paste(view, corner)

    prior, second_corner = _find_comparison_timepoint(nodule), (_MARGIN + _LARGE_TILE + 10, 106)
    draw_tile(
        current,
        f"Now: {_format_timepoint_size(current, nodule)}",
        (_MARGIN, 106),
        _LARGE_TILE,
        main_plane,
    )
    small_tiles: list[tuple[str, str, tuple[int, int]]] = [
        ("Soft tissue", main_plane, SOFT_TISSUE_WINDOW)
    ]
    planes = [name.lower() for name in PLANES if name.lower() != main_plane]
    if prior:
        draw_tile(
            prior,
            f"{format_date(prior.acquired)}: {_format_timepoint_size(prior, nodule)}",
            second_corner,
            _LARGE_TILE,
            main_plane,
        )
    else:
        draw_tile(
            current, "Soft tissue", second_corner, _LARGE_TILE, main_plane, small_tiles.pop()[2]
        )
    small_tiles += [(name.capitalize(), name, LUNG_WINDOW) for name in planes]
    top = 106 + _LARGE_TILE + 42
    for column, (title, plane, window) in enumerate(small_tiles):
        draw_tile(current, title, (_MARGIN + column * (_TILE + 10), top), _TILE, plane, window)
    if anatomy:
        _draw_lung_projection(
            canvas, anatomy, [nodule], _MARGIN + len(small_tiles) * (_TILE + 10), top, _TILE
        )
    y = _draw_assessment(canvas, nodule, x=930)
    y = (
        max(_draw_volume_chart(canvas, nodule, (930, y, _WIDTH - _MARGIN, y + 200)), top + _TILE)
        + 14
    )
    y = canvas.write_text(
        _MARGIN,
        y,
        f"{format_model_basis(findings)} {NOTICE}",
        14,
        MUTED,
        width=_WIDTH - 60,
    )
    return canvas.crop_to_height(y + _MARGIN)


def _find_comparison_timepoint(nodule: Nodule) -> Timepoint | None:
    """Return the timepoint that growth was measured against, or else the latest prior one."""
    located = [timepoint for timepoint in nodule.history[:-1] if timepoint.position_mm]
    growth_baselines = [
        timepoint
        for timepoint in located
        if nodule.growth and timepoint.study_uid == nodule.growth.since_study_uid
    ]
    return next(reversed(growth_baselines or located), None)


def _format_timepoint_size(timepoint: Timepoint, nodule: Nodule) -> str:
    if (measurement := timepoint.measurement) is None:
        return "not there" if timepoint.presence == "absent" else "not matched"
    if nodule.is_opacity:
        return format_extent(measurement)
    return f"{measurement.long_axis_mm:.1f} x {measurement.short_axis_mm:.1f} mm, {measurement.volume_mm3:,} mm3"


def _draw_assessment(canvas: Canvas, nodule: Nodule, x: int) -> float:
    y = canvas.draw_badge(x, 80, nodule.triage, 30)
    rows = [("Finding", format_sentence(describe_nodule(nodule)))]
    if nodule.risk:
        rows.insert(0, ("Probability of cancer", format_probability(nodule.risk)))
    rows.append(("Reasons", format_nodule_reasons(nodule)))
    for heading, text in rows:
        if text:
            y = canvas.write_text(x, y + 12, heading.upper(), 13, MUTED, bold=True)
            y = canvas.write_text(x, y + 1, text, 17, width=_WIDTH - _MARGIN - x)
    return y + 14


def _draw_volume_chart(
    canvas: Canvas, nodule: Nodule, box: tuple[float, float, float, float]
) -> float:
    """Draw the volume curve in `box` (left, top, right, bottom), and return the y below it."""
    left, top, right, bottom = box
    curve = build_volume_curve(nodule.history)
    if curve is None or nodule.is_opacity:
        return top
    colour, axis_y = get_nodule_colour(nodule.number), bottom - 36
    canvas.write_text(left, top, curve.title, 16, MUTED)
    canvas.draw.rectangle([left, top + 24, right, bottom], PANEL)
    positions = [
        (left + 46 + (right - left - 92) * point.x, axis_y - (bottom - top - 104) * point.y)
        for point in curve.points
    ]
    canvas.draw.line([left + 12, axis_y, right - 12, axis_y], MUTED)
    canvas.draw.line(positions, colour, 3, "curve")
    for (x, y), point in zip(positions, curve.points, strict=True):
        canvas.draw.circle((x, y), 5, colour)
        canvas.draw.text((x, y - 11), point.value, FOREGROUND, load_font(14), "ms")
    for index in (0, -1):
        anchor = positions[index][0], axis_y + 10
        canvas.draw.text(anchor, curve.points[index].day, MUTED, load_font(13), "mt")
    return bottom
