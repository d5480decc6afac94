"""Which measurements are compared once a radiologist has corrected one of two timepoints."""

from dataclasses import dataclass

from cadcore.findings import Measurement, Timepoint


@dataclass(frozen=True)
class TimepointVersions:
    """One timepoint as the segmenter measured it, and as it is reported."""

    automatic: Timepoint
    # With the radiologist's values. Corrected axes have scaled its volume and mass.
    reported: Timepoint
    has_stated_core: bool = False
    is_volume_estimated: bool = False

    @property
    def is_resized(self) -> bool:
        """Whether the correction changed the diameter or the volume."""
        automatic, reported = map(get_measurement, (self.automatic, self.reported))
        return (automatic.mean_diameter_mm, automatic.volume_mm3) != (
            reported.mean_diameter_mm,
            reported.volume_mm3,
        )

    @property
    def is_core_corrected(self) -> bool:
        """Whether the radiologist stated a core that differs from the segmenter's."""
        automatic, reported = map(get_measurement, (self.automatic, self.reported))
        return self.has_stated_core and automatic.solid_core_mm != reported.solid_core_mm

    @property
    def is_retyped(self) -> bool:
        """Whether the correction changed the type."""
        return self.automatic.type != self.reported.type


TimepointPair = tuple[Timepoint, Timepoint]


def get_measurement(timepoint: Timepoint) -> Measurement:
    """Return the measurement of `timepoint`, on which the nodule must be present."""
    assert timepoint.measurement is not None
    return timepoint.measurement


def scale_to_diameter(size: Measurement, mask_diameter_mm: float) -> Measurement:
    """Scale the volume and mass of `size`, which are those of a mask of `mask_diameter_mm`."""
    if size.mean_diameter_mm == mask_diameter_mm or not mask_diameter_mm:
        return size
    factor = (size.mean_diameter_mm / mask_diameter_mm) ** 3
    return size.replace(
        volume_mm3=max(round(size.volume_mm3 * factor), 1),
        mass_mg=size.mass_mg * factor,
        excess_mass_mg=size.excess_mass_mg and size.excess_mass_mg * factor,
    )


def select_size_pair(prior: TimepointVersions, current: TimepointVersions) -> TimepointPair:
    """Select the reported sizes, unless a correction of the prior alone would hide an increase."""
    pairs = [(prior.reported, current.reported)]
    if prior.is_resized and not current.is_resized:
        pairs.append((prior.automatic, current.automatic))
    return min(pairs, key=lambda pair: get_measurement(pair[0]).mean_diameter_mm)


def select_core_pair(prior: TimepointVersions, current: TimepointVersions) -> TimepointPair:
    """Select the cores likewise. A type that was corrected on the prior alone is not compared."""
    reported = prior.reported, current.reported
    if current.is_core_corrected or current.is_retyped:
        return reported
    automatic = prior.automatic, current.automatic
    pairs = [reported, automatic] if prior.is_core_corrected else [automatic]
    return min(pairs, key=lambda pair: get_measurement(pair[0]).solid_core_mm)
