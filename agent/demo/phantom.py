"""A synthetic chest phantom. It exercises the software and supports no clinical claim."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from cadcore.base_model import Array
from cadcore.imaging.geometry import Grid, Point, Volume, as_point

_LUNG_HU = -850
_FIELD_MM = (310, 260, 360)


@dataclass(frozen=True)
class Lesion:
    """A spherical nodule, with an optional core and spicules."""

    # In a full-sized chest at rest: x to the patient's left, y to the back, z to the head.
    position: Point
    diameter_mm: float
    hu: float = 30
    core_mm: float = 0
    core_hu: float = 30
    spicules: int = 0


@dataclass(frozen=True)
class ChestPhantom:
    """A chest with `lesions`.

    `scale` sizes the body, `inflation` stretches it along z, and `table_mm` translates it.
    """

    lesions: Sequence[Lesion] = ()
    scale: float = 1.0
    inflation: float = 1.0
    table_mm: Point = (0, 0, 0)
    vessel_seed: int = 0

    def to_scan_position(self, position: ArrayLike) -> Point:
        """Transform `position` from the full-sized resting chest to this scan's patient coordinates."""
        return as_point(np.asarray(position) * self._stretch + self.table_mm)

    @property
    def _stretch(self) -> Array:
        return np.multiply(self.scale, (1, 1, self.inflation))

    def scan(
        self,
        slice_mm: float = 1.0,
        pixel_mm: float = 0.9,
        noise: float = 15,
        seed: int = 0,
        matrix: int = 0,
    ) -> Volume:
        """Render a CT volume. `noise` is an SD in HU, and a non-zero `matrix` sets rows and columns."""
        spacing = np.array([slice_mm, pixel_mm, pixel_mm])
        slices, rows, columns = (int(n) for n in self.scale * np.array(_FIELD_MM) / spacing)
        grid = Grid.from_centre(self.table_mm, spacing, (slices, matrix or rows, matrix or columns))
        hu, lungs = self._draw_body(grid)
        canvas = Volume(hu, grid)
        for start, end, radius in self._generate_vessels():
            _draw_capsule(
                canvas,
                self.to_scan_position(start),
                self.to_scan_position(end),
                radius * self.scale**0.5,
                20,
                lungs,
            )
        for lesion in self.lesions:
            self._draw_lesion(canvas, lesion)
        rng = np.random.default_rng(seed)
        voxels = np.empty(grid.shape, np.int16)
        for index, plane in enumerate(hu):
            voxels[index] = np.maximum(
                plane + noise * rng.standard_normal(plane.shape, np.float32), -1024
            )
        return Volume(voxels, grid)

    def _draw_body(self, grid: Grid) -> tuple[Array, Array]:
        first = (grid.origin - self.table_mm) / self._stretch
        z, y, x = (
            (start + step * np.arange(count)).astype(np.float32)
            for start, step, count in zip(
                first[::-1], grid.spacing / self._stretch[::-1], grid.shape, strict=True
            )
        )
        y = y[:, None]

        def draw_ellipse(centre: tuple[float, float], radii: tuple[float, float]) -> Array:
            relative_distance = np.hypot((x - centre[0]) / radii[0], (y - centre[1]) / radii[1])
            return np.asarray(
                np.clip(0.5 + (1 - relative_distance) * min(radii) * self.scale / 1.2, 0, 1)
            )

        body = (
            -1000 + 910 * draw_ellipse((0, 0), (168, 120)) + 130 * draw_ellipse((0, 0), (158, 110))
        )
        body += 330 * draw_ellipse((0, 70), (17, 16))
        ribs = draw_ellipse((0, 0), (150, 102)) - draw_ellipse((0, 0), (143, 95))
        mediastinum = np.maximum(draw_ellipse((0, 70), (26, 40)), draw_ellipse((0, -5), (20, 95)))
        dome = -132 + 42 * np.maximum(0, 1 - ((np.abs(x) - 70) / 75) ** 2 - ((y + 10) / 95) ** 2)
        hu, lungs = np.empty(grid.shape, np.float32), np.zeros(grid.shape, bool)
        for index, height in enumerate(z):
            hu[index] = body + 450 * ribs * (np.sin((height + y / 4) / 3.8) > 0.3)
            width = max(0.0, 1 - (max(height + 30, 0) / 165) ** 2.6) ** 0.5
            if width > 0.1:
                offset = 45 + 28 * width
                lung = np.maximum(
                    *(
                        draw_ellipse((side * offset, 2), (66 * width, 86 * width))
                        for side in (-1, 1)
                    )
                )
                heart = max(0.01, 1 - ((height + 55) / 68) ** 2) ** 0.5
                lung *= (1 - mediastinum) * (1 - draw_ellipse((16, -32), (56 * heart, 46 * heart)))
                lung *= np.clip(0.5 + (height - dome) / 2, 0, 1) * draw_ellipse((0, 0), (141, 93))
                hu[index] += (_LUNG_HU - hu[index]) * lung
                lungs[index] = lung > 0
            if height > 40:
                hu[index] += (-1000 - hu[index]) * draw_ellipse((0, 0), (8, 8))
        return hu, lungs

    def _generate_vessels(self) -> Iterator[tuple[Array, Array, float]]:
        rng = np.random.default_rng(self.vessel_seed)
        pending = [
            (np.array([22.0 * side, 12, 10]), np.array([0.6 * side, back, up]), 3.0, 40.0)
            for side in (-1, 1)
            for back, up in (
                (-0.7, 0.6),
                (0.5, 0.9),
                (-0.8, -0.2),
                (0.8, -0.1),
                (0.4, -1.2),
                (0, 0.1),
                (0, 1.5),
            )
        ]
        while pending:
            start, direction, radius, length = pending.pop()
            direction = direction / np.linalg.norm(direction)
            end = start + direction * length
            branches = [
                (end, direction + rng.normal(0, 0.5, 3), 0.72 * radius, 0.8 * length)
                for _ in range(2)
            ]
            if radius > 0.7:
                pending += branches
            yield start, end, radius

    def _draw_lesion(self, canvas: Volume, lesion: Lesion) -> None:
        centre, radius = np.array(self.to_scan_position(lesion.position)), lesion.diameter_mm / 2
        for direction in np.random.default_rng(lesion.spicules).normal(0, 1, (lesion.spicules, 3)):
            direction *= radius / np.linalg.norm(direction)
            _draw_capsule(canvas, centre, centre + 0.65 * direction, 0.45 * radius, lesion.hu)
            _draw_capsule(canvas, centre, centre + 1.7 * direction, 0.45, -100)
        _draw_capsule(canvas, centre, centre, radius, lesion.hu)
        if lesion.core_mm:
            _draw_capsule(canvas, centre, centre, lesion.core_mm / 2, lesion.core_hu)


def _draw_capsule(
    canvas: Volume,
    start: ArrayLike,
    end: ArrayLike,
    radius: float,
    hu: float,
    within: Array | None = None,
) -> None:
    """Draw a capsule with partial volume at its edge. With `start` equal to `end` it is a sphere."""
    box = canvas.grid.compute_box(np.array([start, end]), radius + 1.5)
    crop, axis = canvas.crop(box), np.subtract(end, start)
    thickness = float(canvas.grid.spacing[0])
    layers = max(1, round(thickness))
    offsets, fraction = crop.grid.compute_positions() - start, np.zeros(crop.grid.shape)
    for depth in (np.arange(layers) + 0.5) / layers - 0.5:
        points = offsets + np.array([0, 0, depth * thickness])
        along = np.clip(points @ axis / max(axis @ axis, 1e-9), 0, 1)
        distance = np.linalg.norm(points - along[..., None] * axis, axis=-1)
        fraction += np.clip(0.5 + (radius - distance) / 1.2, 0, 1) / layers
    crop.voxels[...] += (hu - crop.voxels) * (
        fraction if within is None else fraction * within[box]
    )
