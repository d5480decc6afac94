"""How far volume and mass can differ between two scans of an unchanged nodule."""

import bisect
import math

from cadcore.base_model import FrozenModel
from cadcore.findings import Measurement

MIN_CHANGE_FRACTION = 0.25
DIAMETER_EDGES_MM = (6.0, 8.0, 15.0)
PROTOCOLS = ("both thin", "both thick", "one thicker, to 3 mm", "one thicker, over 3 mm")
FIRST_MIXED_PROTOCOL = 2
_LimitTable = tuple[tuple[tuple[float, float], ...], ...]


def get_repeatability_cell(
    diameter_mm: float, first_slice_mm: float, second_slice_mm: float
) -> tuple[int, int]:
    """Return the row (diameter class) and the column (index in `PROTOCOLS`) of a limit table."""
    thinner, thicker = sorted((first_slice_mm, second_slice_mm))
    protocol = (
        FIRST_MIXED_PROTOCOL + (thicker > 3)
        if thicker > max(1.5, 1.25 * thinner)
        else int(thicker > 1.5)
    )
    return bisect.bisect_right(DIAMETER_EDGES_MM, diameter_mm), protocol


class Repeatability(FrozenModel):
    """By diameter and protocol: how far the log volume can fall and rise on the thicker scan.

    The two differ where slices do, because thick slices make a small nodule look larger.
    """

    limits: _LimitTable
    # Of the excess mass. A table from 0.2.0 has none, and that of the volume is then used.
    mass_limits: _LimitTable | None = None

    def get_log_limits(
        self, before: Measurement, after: Measurement, of_mass: bool = False
    ) -> tuple[float, float]:
        """Return the fall and the rise in log volume, or log mass, that error can explain."""
        diameter = (before.mean_diameter_mm + after.mean_diameter_mm) / 2
        row, column = get_repeatability_cell(diameter, before.slice_mm, after.slice_mm)
        table = (of_mass and self.mass_limits) or self.limits
        fall, rise = table[row][column][:: 1 if after.slice_mm >= before.slice_mm else -1]
        if not of_mass:
            # A change of protocol must not make shrinkage easier to call than either protocol does.
            cells = (
                get_repeatability_cell(diameter, size.slice_mm, size.slice_mm)
                for size in (before, after)
            )
            fall = max(fall, *(table[row][same_protocol][0] for _, same_protocol in cells))
        return max(fall, -math.log1p(-MIN_CHANGE_FRACTION)), max(
            rise, math.log1p(MIN_CHANGE_FRACTION)
        )
