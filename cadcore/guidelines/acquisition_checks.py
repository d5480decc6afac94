"""Checks a scan's technique against the limits for screening, and against another scan's."""

from cadcore.anatomy.chest_anatomy import ChestAnatomy
from cadcore.findings import Acquisition, Technique
from cadcore.reasons import Reason, filter_reasons, make_reason

# The AAPM's limits. That for dose is for a patient of 170 cm and 70 kg.
_MAX_CTDI_MGY = 3.0
_MAX_SLICE_MM = 2.5
_MIN_KVP = 100
_MAX_KVP = 140
# Unenhanced blood is under 70 HU.
_ENHANCED_HU = 110


def assess_technique(acquisition: Acquisition, anatomy: ChestAnatomy) -> Technique:
    """Check `acquisition` against the screening limits.

    Contrast and sharpness are read from the pixels, since headers often misstate them.
    """
    noise = anatomy.sharpness.noise_hu
    contrast = None if anatomy.blood_hu is None else anatomy.blood_hu > _ENHANCED_HU
    dose, kvp = acquisition.ctdi_vol_mgy or 0, acquisition.kvp or _MIN_KVP
    departures = filter_reasons(
        (
            dose > _MAX_CTDI_MGY and acquisition.ctdi_phantom != "head",
            make_reason("dose_too_high", mgy=_MAX_CTDI_MGY),
        ),
        (
            acquisition.slice_mm > _MAX_SLICE_MM + 0.01,
            make_reason("slices_too_thick", mm=_MAX_SLICE_MM),
        ),
        (
            acquisition.interval_mm > acquisition.slice_mm + 0.05,
            make_reason("slices_too_far_apart"),
        ),
        (
            not _MIN_KVP <= kvp <= _MAX_KVP,
            make_reason("voltage_outside_limits", low=_MIN_KVP, high=_MAX_KVP),
        ),
        (contrast, make_reason("contrast_given")),
    )
    return Technique(
        **{
            **dict(acquisition),
            "sharp_kernel": acquisition.sharp_kernel or anatomy.sharpness.is_sharp,
        },
        contrast=contrast,
        blood_hu=anatomy.blood_hu,
        noise_hu=None if noise is None else round(noise[0]),
        departures=departures,
    )


def compare_techniques(
    prior: Technique, current: Technique, has_different_blur: bool
) -> tuple[Reason, ...]:
    """List the differences. `has_different_blur`: sharpness matching smoothed the scans unequally."""

    def exceeds_ratio(first: float | None, second: float | None, ratio: float) -> bool:
        return bool(first and second and max(first, second) > ratio * min(first, second))

    has_different_kernel = prior.kernel != current.kernel and prior.kernel and current.kernel
    slices, doses, noise = (
        (getattr(prior, name), getattr(current, name))
        for name in ("slice_mm", "ctdi_vol_mgy", "noise_hu")
    )
    return filter_reasons(
        (has_different_kernel, make_reason("other_kernel", then=prior.kernel, now=current.kernel)),
        (has_different_blur and not has_different_kernel, make_reason("other_sharpness")),
        (
            exceeds_ratio(*slices, 1.2),
            make_reason("other_thickness", then=slices[0], now=slices[1]),
        ),
        (exceeds_ratio(*doses, 1.5), make_reason("other_dose", then=doses[0], now=doses[1])),
        (exceeds_ratio(*noise, 1.5), make_reason("other_noise", then=noise[0], now=noise[1])),
        (
            {prior.contrast, current.contrast} == {True, False},
            make_reason("contrast_only_now" if current.contrast else "contrast_only_then"),
        ),
    )
