"""Builds the findings of one nodule from its observations and the radiologists' input."""

from collections.abc import Sequence

from cadcore.analysis.clinical_context import ClinicalContext
from cadcore.analysis.nodule_findings.nodule_progression import assess_progression
from cadcore.analysis.nodule_findings.nodule_reasons import (
    list_cautions,
    list_reader_differences,
    list_triage_reasons,
)
from cadcore.analysis.nodule_findings.nodule_scores import NoduleScores
from cadcore.analysis.nodule_findings.reader_input import collect_reader_input, correct_location
from cadcore.analysis.observations import NumberedNodule, ScanSummary
from cadcore.analysis.scoring import classify_nodule
from cadcore.findings import Nodule, PriorStudy, Recommendation, RiskFactors, Source
from cadcore.guidelines.interface import NoduleHistory
from cadcore.imaging.geometry import Point
from cadcore.models import Models
from cadcore.reasons import make_reason
from cadcore.segmentation.measured_segmentation import MeasuredSegmentation


class NoduleBuilder:
    """Builds a `Nodule` in two steps, since a guideline needs the `history` of all nodules."""

    def __init__(
        self,
        nodule: NumberedNodule,
        summary: ScanSummary,
        priors: Sequence[PriorStudy],
        context: ClinicalContext,
        factors: RiskFactors,
        models: Models,
        source: Source,
    ) -> None:
        self._nodule = nodule
        self._summary = summary
        self._context = context
        self._models = models
        self._source = source
        self._observation = nodule.automatic_observations[summary.study_uid]
        self._scores = _score_observations(nodule, summary, priors, context, factors, models)
        self._progression = assess_progression(
            self._scores, priors, context, models, self.is_opacity
        )

    @property
    def is_confirmed(self) -> bool:
        """Whether a radiologist has annotated or accepted the nodule."""
        return self._source != "finder"

    @property
    def is_opacity(self) -> bool:
        """Whether it is an unconfirmed detection that has no segmenter's mask, or is unlike a nodule."""
        segmentation = self._observation.segmentation
        if segmentation is None or self.is_confirmed:
            return False
        return not segmentation.confidence or segmentation.measurement.opacity_pattern is not None

    @property
    def history(self) -> NoduleHistory:
        """The nodule's input to a guideline."""
        return self._progression.history

    def build(self, lung_rads: Recommendation | None, advice: Recommendation | None) -> Nodule:
        """Build the nodule, given its recommendations by Lung-RADS and by the site's guideline.

        Both are None for an opacity and for an exempt patient.
        """
        scores, progression, observation = self._scores, self._progression, self._observation
        current, model = progression.current, self._models.risk
        latest = current or list(scores.reported.values())[-1]
        reasons = list_cautions(scores, progression, self.is_opacity)
        reasons += list_reader_differences(scores, progression.growth)
        if not self.is_confirmed and observation.product:
            reasons.append(make_reason("found_by", maker=observation.product))
        triage = None
        if progression.change != "resolved" and lung_rads and advice:
            triage = classify_nodule(
                latest, model, self.history, lung_rads, progression.change, progression.growth
            )
            reasons += list_triage_reasons(triage, advice, progression, model.thresholds)
        rated = current if triage else None
        values = scores.reader_values.get(observation.study_uid)
        reader_segmentation = scores.reader_input.segmentations.get(observation.study_uid)
        segmentation = (reader_segmentation or current.segmentation) if current else None
        key_position = _get_key_position(segmentation) if segmentation else observation.position_mm
        numbers = self._summary.instance_numbers
        is_screening = self._context.purpose == "screening"
        return Nodule(
            tracking_uid=self._nodule.tracking_uid,
            number=self._nodule.number,
            also_known_as=self._nodule.tracking_uids[1:],
            source=self._source,
            confirmed=self.is_confirmed,
            is_opacity=self.is_opacity,
            position_mm=current.size.position_mm if current else observation.position_mm,
            location=scores.location,
            series_number=numbers.series if numbers else None,
            image_number=numbers.get_image_number(key_position) if numbers else None,
            type=latest.type,
            margin=(values and values.margin) or latest.risk_inputs.variables.margin,
            borderline_type=latest.borderline.type if latest.borderline else None,
            mask=segmentation.mask if segmentation else None,
            drawn_by_reader=bool(current and reader_segmentation),
            is_separate=observation.is_separate,
            treated=scores.reader_input.is_treated,
            found_by=observation.product,
            reader_values=values,
            outline_confidence=current.segmentation.confidence if current else None,
            measurement=current.size if current else None,
            characteristics=rated.characteristics if rated else {},
            risk=rated.risk if rated else None,
            triage=triage.triage if triage and current else None,
            lung_rads=triage.lung_rads if triage and is_screening else None,
            recommendation=advice if triage else None,
            interpretation=progression.interpretation,
            change=progression.change,
            growth=progression.growth,
            reasons=tuple(reasons),
            history=tuple(progression.timepoints),
        )


def _score_observations(
    nodule: NumberedNodule,
    summary: ScanSummary,
    priors: Sequence[PriorStudy],
    context: ClinicalContext,
    factors: RiskFactors,
    models: Models,
) -> NoduleScores:
    observations = nodule.automatic_observations
    reader_input = collect_reader_input(nodule, summary, context)
    location = observations[summary.study_uid].location
    assert location is not None
    acquisition_times = {prior.study_uid: prior.acquired for prior in priors}
    acquisition_times[summary.study_uid] = summary.acquired
    return NoduleScores(
        observations,
        acquisition_times,
        summary.study_uid,
        reader_input,
        correct_location(location, reader_input),
        factors,
        models,
    )


def _get_key_position(segmentation: MeasuredSegmentation) -> Point:
    """Return a point on the axial slice on which the nodule was measured, or else its centre."""
    size = segmentation.measurement
    if size.calipers and size.calipers.plane == "axial":
        return size.calipers.long_ends[0]
    return size.position_mm
