"""Drawing primitives: CT sections with contours, wrapped text, and triage badges."""

from functools import cache
from importlib import util
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image, ImageDraw, ImageFont
from skimage import measure

from agent.reporting.text.findings import TRIAGE_NAMES, apply_typography
from cadcore.findings import Calipers, Triage
from cadcore.imaging.geometry import Grid, Volume

Colour = tuple[int, int, int]
BACKGROUND = (14, 18, 24)
PANEL = (27, 33, 43)
FOREGROUND = (236, 240, 245)
MUTED = (156, 167, 182)
LUNG_WINDOW = (-600, 1500)
SOFT_TISSUE_WINDOW = (40, 400)
TRIAGE_COLOURS: dict[Triage | None, Colour] = {
    "low_risk": (86, 180, 233),
    "indeterminate": (240, 200, 66),
    "high_risk": (255, 116, 82),
    None: MUTED,
}
_TRIAGE_SYMBOLS: dict[Triage, str] = {"low_risk": "●", "indeterminate": "◆", "high_risk": "▲"}
_CALIPER_COLOUR = (214, 40, 60)
_NODULE_COLOURS = ((0, 214, 170), (232, 130, 255), (255, 168, 46), (112, 196, 255), (186, 230, 72))
# The patient's directions down and across each image, and the letters at its left and top.
PLANES = {
    "Axial": ((0, 1, 0), (1, 0, 0), "RA"),
    "Coronal": ((0, 0, -1), (1, 0, 0), "RS"),
    "Sagittal": ((0, 0, -1), (0, 1, 0), "AS"),
}


def get_nodule_colour(nodule_number: int) -> Colour:
    """Return the RGB colour of a nodule, which is the same in images and in the SEG."""
    return _NODULE_COLOURS[(nodule_number - 1) % len(_NODULE_COLOURS)]


def get_font_path(bold: bool = False) -> Path:
    """Return the path of DejaVu Sans, which matplotlib installs. Importing that would take 0.5 s."""
    package = util.find_spec("matplotlib")
    assert package is not None and package.origin is not None
    name = "DejaVuSans-Bold.ttf" if bold else "DejaVuSans.ttf"
    return Path(package.origin).parent / "mpl-data" / "fonts" / "ttf" / name


@cache
def load_font(size: int, bold: bool = False) -> ImageFont.FreeTypeFont:
    """Return the font at `size` pixels."""
    return ImageFont.truetype(get_font_path(bold), size, layout_engine=ImageFont.Layout.BASIC)


def make_plane_grid(plane: str, centre: ArrayLike, width_mm: float, size: int) -> Grid:
    """Return a one-slice grid of `size` x `size` pixels around `centre` (mm), in a plane of `PLANES`."""
    down, across, _ = PLANES[plane]
    steps = np.array([np.cross(across, down), down, across]) * width_mm / size
    return Grid(np.asarray(centre) - (size - 1) / 2 * (steps[1] + steps[2]), steps, (1, size, size))


def render_windowed_slice(
    scan: Volume, grid: Grid, window: tuple[int, int] = LUNG_WINDOW
) -> Image.Image:
    """Return `scan` resampled on the one-slice `grid`, in grey. `window` is level and width in HU."""
    level, width = window
    grey = np.clip((scan.resample(grid, fill_value=-1350)[0] - level) / width + 0.5, 0, 1)
    return Image.fromarray((255 * grey).astype(np.uint8))


def find_mask_contours(mask: Volume, grid: Grid) -> list[np.ndarray]:
    """Return the closed contours of `mask` on the one-slice `grid`, as rows and columns."""
    coverage = np.pad(mask.resample(grid, fill_value=0.0)[0], 1)
    return [contour - 1 for contour in measure.find_contours(coverage, 0.5)]


def render_section(
    scan: Volume,
    mask: Volume | None,
    centre: ArrayLike,
    width_mm: float,
    colour: Colour,
    plane: str = "Axial",
    size: int = 300,
    calipers: Calipers | None = None,
    window: tuple[int, int] = LUNG_WINDOW,
) -> Image.Image:
    """Return a square of `scan`, `size` pixels wide, with contours, orientation letters and a scale bar.

    With `calipers`, it shows the section on which those were measured.
    """
    grid = make_plane_grid(plane, centre, width_mm, size // 2)
    if calipers:
        level = grid.to_index(calipers.long_ends[0])[0]
        grid = make_plane_grid(
            plane, np.asarray(centre) + level * grid.steps[0], width_mm, size // 2
        )
    image = (
        render_windowed_slice(scan, grid, window)
        .resize((size, size), Image.Resampling.BICUBIC)
        .convert("RGB")
    )
    draw = ImageDraw.Draw(image)
    if mask:
        for contour in find_mask_contours(mask, grid):
            points = [(2 * column + 0.5, 2 * row + 0.5) for row, column in contour]
            draw.line(points, colour, 2, "curve")
    if calipers:
        for ends in (calipers.long_ends, calipers.short_ends):
            points = [(2 * column + 0.5, 2 * row + 0.5) for _, row, column in grid.to_index(ends)]
            draw.line(points, _CALIPER_COLOUR, 2 if size > 250 else 1)
    if mask is None and window == LUNG_WINDOW:
        middle = size / 2
        for x, y in ((1, 0), (-1, 0), (0, 1), (0, -1)):
            draw.line(
                [middle + 18 * x, middle + 18 * y, middle + 34 * x, middle + 34 * y], colour, 2
            )
    bar_length, baseline = 10 * size / width_mm, size - 12
    draw.rectangle([9, baseline - 2, 11 + bar_length, baseline + 3], FOREGROUND, "black")
    left, top = tuple(PLANES[plane][2])
    labels = (
        ((10, baseline - 5), "10 mm", "ls"),
        ((6, size / 2), left, "lm"),
        ((size / 2, 4), top, "mt"),
    )
    for position, text, anchor in labels:
        draw.text(
            position, text, FOREGROUND, load_font(13), anchor, stroke_width=2, stroke_fill="black"
        )
    return image


class Canvas:
    """A dark image to draw on from the top, and then crop to the height used."""

    def __init__(self, width: int, max_height: int) -> None:
        self.image = Image.new("RGB", (width, max_height), BACKGROUND)
        self.draw = ImageDraw.Draw(self.image)

    def write_text(
        self, x: float, y: float, text: str, size: int = 17, colour: Colour = FOREGROUND,
        bold: bool = False, width: float = 9999,
    ) -> float:  # fmt: skip
        """Draw `text` wrapped at `width` pixels, and return the y below it."""
        font, line = load_font(size, bold), ""
        for word in apply_typography(text).split():
            if line and font.getlength(f"{line} {word}") > width:
                self.draw.text((x, y), line, colour, font)
                y, line = y + 1.35 * size, ""
            line = f"{line} {word}".strip()
        self.draw.text((x, y), line, colour, font)
        return y + 1.35 * size

    def draw_badge(self, x: float, y: float, triage: Triage | None, size: int = 17) -> float:
        """Draw `triage` as a symbol and a name as well as a colour, and return the y below it."""
        text = f"{_TRIAGE_SYMBOLS[triage]} {TRIAGE_NAMES[triage]}" if triage else "No class"
        return self.write_text(x, y, text, size, TRIAGE_COLOURS[triage], bold=True)

    def crop_to_height(self, height: float) -> Image.Image:
        """Return the top `height` rows, rounded down to an even number."""
        return self.image.crop((0, 0, self.image.width, int(height) // 2 * 2))
