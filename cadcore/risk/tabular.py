"""Risk inputs, Lung-RADS category and triage for nodules from a table, without images."""

import math
from collections import defaultdict
from collections.abc import Sequence
from datetime import timedelta
from functools import lru_cache
from typing import Literal, NamedTuple, cast

from cadcore.findings import (
    Category,
    Lobe,
    Measurement,
    NoduleType,
    RiskFactors,
    Triage,
    round_half_up,
)
from cadcore.guidelines import GUIDELINES
from cadcore.guidelines.interface import (
    UNDATED,
    Examination,
    NoduleHistory,
    NoduleSnapshot,
    SizeChange,
)
from cadcore.guidelines.lung_rads import GROWTH_MM
from cadcore.risk.nlst_mapping import get_lobe_level
from cadcore.risk.outcome import MAX_LOG_GROWTH, ChangeTerms, Margin, NlstVariables, ReportedType
from cadcore.risk.triage import SCREENING_THRESHOLDS, TriageInputs, classify_risk

ReportedChange = Literal["baseline", "new", "stable", "growing", "uncertain"]
# A nodule that is stable after a year has had the scans that Lung-RADS asks for on the way.
_STABLE_ON_DAYS = (92, 274, 365)


class ReportedNodule(NamedTuple):
    """A nodule as a radiology report describes it."""

    examination: str
    long_axis_mm: float | None
    short_axis_mm: float | None = None
    type: ReportedType | None = None
    margin: Margin | None = None
    lobe: Lobe | None = None
    change: ReportedChange | None = None
    denser: bool | None = None
    factors: RiskFactors = RiskFactors()
    # If both are known, the previous round is taken into account.
    patient: str = ""
    round: int | None = None

    @property
    def mean_diameter_mm(self) -> float | None:
        """The mean of both axes to 0.1 mm, or the long axis if the short one is unknown."""
        long = self.long_axis_mm
        return long and round_half_up((long + (self.short_axis_mm or long)) / 2, 1)

    @property
    def nodule_type(self) -> NoduleType:
        """One of the three types of the guidelines and Brock. Any other type counts as solid."""
        return self.type if self.type == "part_solid" or self.type == "non_solid" else "solid"


def map_reported_nodules(nodules: Sequence[ReportedNodule]) -> list[NlstVariables]:
    """Return the NLST variables of each of `nodules`, with change terms from its previous round."""
    rounds: dict[tuple[str, int, Lobe | None], list[ReportedNodule]] = defaultdict(list)
    for nodule in nodules:
        if nodule.patient and nodule.round is not None and nodule.lobe and nodule.long_axis_mm:
            rounds[nodule.patient, nodule.round, nodule.lobe].append(nodule)
    return [
        NlstVariables(
            nodule.long_axis_mm,
            nodule.short_axis_mm,
            nodule.type,
            nodule.margin,
            get_lobe_level(nodule.lobe, nodule.factors.upper_lobe),
            _infer_change_terms(
                nodule, rounds.get((nodule.patient, (nodule.round or 0) - 1, nodule.lobe), ())
            ),
        )
        for nodule in nodules
    ]


def _infer_change_terms(
    current: ReportedNodule, previous_round: Sequence[ReportedNodule]
) -> ChangeTerms:
    """Rows are not linked across rounds, so the prior is the nodule nearest in size in the same lobe."""
    if current.change in ("baseline", "new"):
        return ChangeTerms(new=current.change == "new")
    denser = math.nan if current.denser is None else current.denser
    if current.change not in ("stable", "growing"):
        return ChangeTerms(uncertain=1, denser=denser)
    current_mm, log_growth, was_stable = current.mean_diameter_mm, math.nan, math.nan
    if current_mm and previous_round:
        prior = min(
            previous_round[:20], key=lambda nodule: abs((nodule.mean_diameter_mm or 0) - current_mm)
        )
        log_growth = min(
            max(math.log(current_mm / (prior.mean_diameter_mm or current_mm)), 0), MAX_LOG_GROWTH
        )
        was_stable = prior.change == "stable"
    if current.change == "stable":
        return ChangeTerms(stable=1, denser=denser, second_stable_year=was_stable)
    return ChangeTerms(growing=1, denser=denser, log_growth=log_growth)


def triage_reported_nodule(
    nodule: ReportedNodule, probability: float, doubling_time_days: int | None = None
) -> Triage:
    """Return the triage class of `nodule` at `probability`, under the same rules as for images."""
    # The category can only exclude low risk, so it is not needed above that threshold.
    category = assign_lung_rads_category(nodule) if probability < SCREENING_THRESHOLDS[0] else None
    inputs = TriageInputs(category or "0", nodule.change or "uncertain", doubling_time_days)
    return classify_risk(probability, SCREENING_THRESHOLDS, "ratings", inputs)[0]


def assign_lung_rads_category(nodule: ReportedNodule) -> Category | None:
    """Return the Lung-RADS category of `nodule`, or None if its size is unknown."""
    if (mean_mm := nodule.mean_diameter_mm) is None:
        return None
    return _compute_category(mean_mm, nodule.nodule_type, nodule.change, bool(nodule.denser))


@lru_cache(maxsize=20_000)
def _compute_category(
    diameter_mm: float, nodule_type: NoduleType, change: ReportedChange | None, denser: bool
) -> Category:
    """A report gives no core size, so the core of a part-solid nodule is taken as half its diameter."""
    size = Measurement.model_construct(
        mean_diameter_mm=diameter_mm,
        solid_core_mm={"solid": diameter_mm, "part_solid": diameter_mm / 2, "non_solid": 0}[
            nodule_type
        ],
    )
    snapshots = [NoduleSnapshot(UNDATED, nodule_type, size)]
    if change == "stable":
        snapshots += [
            NoduleSnapshot(UNDATED + timedelta(days), nodule_type, size, change="stable")
            for days in _STABLE_ON_DAYS
        ]
    elif change == "growing":
        core_grew = denser and nodule_type == "part_solid"
        comparisons = {0: SizeChange(365, GROWTH_MM + 0.1, 2, enlarged=True, core_grew=core_grew)}
        # Its earlier size is not known, and must not set the category.
        snapshots = [
            NoduleSnapshot(
                UNDATED,
                nodule_type,
                Measurement.model_construct(mean_diameter_mm=1, solid_core_mm=0),
            ),
            NoduleSnapshot(
                UNDATED + timedelta(365), nodule_type, size, change="growing", changes=comparisons
            ),
        ]
    history = NoduleHistory(
        snapshots, absent_on=UNDATED - timedelta(365) if change == "new" else None
    )
    result = GUIDELINES["lung_rads"].assess(Examination(snapshots[-1].day, [history]))
    return cast(Category, result.nodules[0].category)
