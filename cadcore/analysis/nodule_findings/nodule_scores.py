"""Scores one nodule on each of its scans, without and with the radiologists' values."""

import itertools
from collections.abc import Mapping
from datetime import datetime

from cadcore.analysis.nodule_findings.reader_input import ReaderInput, resolve_reader_values
from cadcore.analysis.observations import Observation
from cadcore.analysis.scoring import ScoredNodule, score_nodule
from cadcore.features.context import compute_change_features
from cadcore.findings import Growth, Location, NoduleType, ReaderValues, RiskFactors, Timepoint
from cadcore.guidelines.lung_rads import GROWTH_MM
from cadcore.models import Models
from cadcore.tracking.corrections import TimepointVersions, scale_to_diameter
from cadcore.tracking.growth import (
    MIN_CORE_MM,
    has_dense_part_grown,
    has_mass_changed,
    make_growth_comparator,
)


class NoduleScores:
    """One nodule's scores on each scan. The dictionaries are keyed by Study UID, oldest first.

    Attributes:
        automatic: The scores by the segmenter's measurements, where the nodule is present.
        reader_values: The radiologists' values, where any apply.
        reported: `automatic`, with the radiologists' masks and values applied.
        corrected: Both versions of each timepoint that a radiologist has corrected.
    """

    def __init__(
        self,
        observations: dict[str, Observation],
        acquisition_times: Mapping[str, datetime | None],
        current_uid: str,
        reader_input: ReaderInput,
        location: Location,
        factors: RiskFactors,
        models: Models,
    ) -> None:
        self.observations = observations
        self.current_uid = current_uid
        self.reader_input = reader_input
        self.location = location
        self._acquisition_times = acquisition_times
        self._factors = factors.replace(upper_lobe=location.upper_lobe)
        self._models = models
        # Cores that are too small to set a type without the nodule's history.
        self._small_cores_mm: dict[str, float] = {}
        self.automatic = {
            uid: self._score(uid)
            for uid, observation in observations.items()
            if observation.segmentation
        }
        self._reconcile_types()
        self.reader_values = resolve_reader_values(observations, reader_input, self._is_unchanged)
        self.reported = dict(self.automatic)
        self.corrected: dict[str, TimepointVersions] = {}
        for uid in self.automatic:
            if uid in reader_input.segmentations or uid in self.reader_values:
                self._apply_reader_input(uid)

    def build_timepoints(self) -> list[Timepoint]:
        """Return the reported timepoints, oldest first, without probabilities."""
        return [self._make_timepoint(uid, self.reported.get(uid)) for uid in self.observations]

    def score_current(self, growth: Growth | None) -> ScoredNodule | None:
        """Return the reported score on the current scan, with `growth` among its features."""
        automatic = self.automatic.get(self.current_uid)
        if automatic and growth:
            return self._score(self.current_uid, automatic.type, as_reported=True, growth=growth)
        return self.reported.get(self.current_uid)

    def _reconcile_types(self) -> None:
        """Make ground glass with a new core part-solid, and keep an unchanged nodule's type."""
        for prior_uid, later_uid in itertools.pairwise(list(self.automatic)):
            prior, later = self.automatic[prior_uid], self.automatic[later_uid]
            before, after = prior.segmentation.measurement, later.segmentation.measurement
            has_new_core = (
                prior.type != "solid"
                and round(after.solid_core_mm - before.solid_core_mm, 1) > GROWTH_MM
                and has_dense_part_grown(before, after)
            )
            if after.solid_core_mm >= MIN_CORE_MM and (
                has_new_core or prior_uid in self._small_cores_mm
            ):
                if later.type == "non_solid":
                    self._small_cores_mm[later_uid] = after.solid_core_mm
                    self.automatic[later_uid] = self._score(later_uid)
            elif prior.type != later.type and not has_mass_changed(
                prior.size, later.size, self._models.repeatability
            ):
                if later.borderline and later.borderline.type == prior.type:
                    self.automatic[later_uid] = self._score(later_uid, prior.type)
                else:
                    self.automatic[prior_uid] = self._score(prior_uid, later.type)

    def _is_unchanged(self, prior_uid: str, later_uid: str) -> bool:
        """Compare the segmenter's own measurements of both scans."""
        prior, later = self.automatic.get(prior_uid), self.automatic.get(later_uid)
        if not (prior and later):
            return False
        compare = make_growth_comparator(self._models.repeatability)
        growth = compare(
            self._make_timepoint(prior_uid, prior), self._make_timepoint(later_uid, later)
        )
        return not (
            growth.grown
            or "core" in growth.unconfirmed
            or has_mass_changed(prior.size, later.size, self._models.repeatability)
        )

    def _apply_reader_input(self, study_uid: str) -> None:
        automatic, values = self.automatic[study_uid], self.reader_values.get(study_uid)
        reported = self._score(study_uid, automatic.type, as_reported=True)
        segmentation = self.reader_input.segmentations.get(study_uid, automatic.segmentation)
        size = scale_to_diameter(reported.size, segmentation.measurement.mean_diameter_mm)
        self.reported[study_uid] = reported
        self.corrected[study_uid] = TimepointVersions(
            automatic=self._make_timepoint(study_uid, automatic),
            reported=self._make_timepoint(study_uid, reported).replace(measurement=size),
            has_stated_core=bool(values and values.solid_core_mm),
            is_volume_estimated=size is not reported.size,
        )

    def _score(
        self,
        study_uid: str,
        preferred_type: NoduleType | None = None,
        as_reported: bool = False,
        growth: Growth | None = None,
    ) -> ScoredNodule:
        """Score the nodule on one scan. `as_reported` applies the reader's mask and values."""
        observation = self.observations[study_uid]
        segmentation, features, size = observation.segmentation, observation.lung_features, None
        assert segmentation is not None
        values = ReaderValues(solid_core_mm=self._small_cores_mm.get(study_uid))
        if as_reported:
            size = self.reader_input.segmentations.get(study_uid, segmentation).measurement
            values = self.reader_values.get(study_uid, values).apply_to(values)
        if growth:
            features = features | compute_change_features(growth)
        return score_nodule(
            segmentation,
            self._models.risk,
            self._get_factors_at(study_uid),
            features,
            size,
            self.location,
            preferred_type,
            values,
        )

    def _get_factors_at(self, study_uid: str) -> RiskFactors:
        """Return the risk factors with the patient's age at that scan."""
        factors = self._factors
        scan_time = self._acquisition_times[study_uid]
        current_time = self._acquisition_times[self.current_uid]
        if factors.age is not None and scan_time and current_time:
            return factors.replace(age=factors.age - (current_time - scan_time).days / 365.25)
        return factors

    def _make_timepoint(self, study_uid: str, scored: ScoredNodule | None) -> Timepoint:
        observation = self.observations[study_uid]
        timepoint = Timepoint(
            study_uid=study_uid,
            acquired=self._acquisition_times[study_uid],
            presence=observation.presence,
            reason=observation.reason,
            position_mm=observation.position_mm,
            match_confidence=observation.match_confidence,
        )
        if scored is None:
            return timepoint
        segmentation = scored.segmentation
        # A radiologist's size is reliable however poor the segmenter's mask is.
        is_resized = scored.size.mean_diameter_mm != segmentation.measurement.mean_diameter_mm
        automatic_size = self.automatic[study_uid].size
        return timepoint.replace(
            measurement=scored.size,
            automatic_measurement=None if scored.size == automatic_size else automatic_size,
            mask=segmentation.mask,
            reliable=segmentation.reliable or (is_resized and not segmentation.cut_off),
            type=scored.type,
        )
