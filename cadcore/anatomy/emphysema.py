"""Emphysema quantification (LAA-950 and Perc15) for both lungs, each lung and each lobe."""

from cadcore.anatomy.chest_anatomy import ChestAnatomy
from cadcore.anatomy.lobes import LOBE_LABELS, segment_lobes
from cadcore.anatomy.lungs import SIDES
from cadcore.base_model import Array
from cadcore.findings import Emphysema, EmphysemaGrade, LowAttenuation, Technique
from cadcore.reasons import filter_reasons, make_reason

# The minimum percentage of the lungs below -950 HU for each grade.
_GRADES: tuple[tuple[float, EmphysemaGrade], ...] = (
    (20, "severe"),
    (10, "moderate"),
    (5, "mild"),
    (0, "none"),
)
_MAX_SLICE_MM = 3.0
_MAX_NOISE_HU = 40
# Denser lungs than this were not scanned at full inspiration, or are diseased.
_MAX_INSPIRATION_HU = -780


def measure_emphysema(anatomy: ChestAnatomy, technique: Technique) -> Emphysema:
    """Measure low attenuation by region, and grade it unless `technique` or coverage is unsuitable."""
    lobes = segment_lobes(anatomy)
    masks: dict[str, Array] = {
        "lungs": anatomy.sides > 0,
        **{f"{side}_lung": anatomy.sides == label for label, side in SIDES.items()},
        **{str(lobe): lobes == lobe_label for lobe, lobe_label in LOBE_LABELS.items()},
    }
    densities = {
        name: density for name, mask in masks.items() if (density := anatomy.measure_density(mask))
    }
    regions = {
        name: LowAttenuation(
            laa950_percent=round(100 * density.share_below_950, 1),
            perc15_hu=density.perc15_hu or 0,
            volume_ml=round(density.air_ml + density.tissue_ml),
        )
        for name, density in densities.items()
    }
    ungraded_reasons = filter_reasons(
        (technique.sharp_kernel, make_reason("sharp_kernel")),
        ((technique.noise_hu or 0) > _MAX_NOISE_HU, make_reason("noisy")),
        (technique.slice_mm > _MAX_SLICE_MM, make_reason("too_thick_to_grade", mm=_MAX_SLICE_MM)),
        (technique.contrast, make_reason("enhanced")),
        (densities["lungs"].mean_hu > _MAX_INSPIRATION_HU, make_reason("not_inflated")),
        (not anatomy.is_covered, make_reason("lung_missing")),
    )
    grade = next(
        name for min_percent, name in _GRADES if regions["lungs"].laa950_percent >= min_percent
    )
    return Emphysema(
        kernel=technique.kernel,
        slice_mm=technique.slice_mm,
        regions=regions,
        lobes_estimated=not all(
            fissure.is_traced for lung in anatomy.fissures.values() for fissure in lung
        ),
        grade=None if ungraded_reasons else grade,
        ungraded_because=ungraded_reasons,
    )
