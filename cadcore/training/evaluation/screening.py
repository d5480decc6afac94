"""The outcome model and Lung-RADS against NLST's cancers, by examination and in folds by person."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import get_args

import numpy as np
from scipy import special, stats
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import log_loss

from cadcore.base_model import Array
from cadcore.findings import NoduleType, Triage
from cadcore.guidelines.rules import rank_category
from cadcore.risk.brock import compute_brock_logit
from cadcore.risk.outcome import KNOTS_MM, build_design_matrix, combine_examination_probabilities
from cadcore.risk.tabular import (
    ReportedChange,
    ReportedNodule,
    assign_lung_rads_category,
    triage_reported_nodule,
)
from cadcore.training import statistics
from cadcore.training.evaluation.tables import ReportTable
from cadcore.training.folds import FOLD_COUNT, assign_patient_folds
from cadcore.training.outcomes import ScreeningData, fit_later_weights, fit_weights

METHOD = (
    "These figures rest on the measurements and comparisons of NLST's radiologists, not on Perinode's "
    "pixels. They are by examination, for a lung cancer diagnosed in that study year or the next, and "
    "cross-validated in five folds by person. About ten forms of the model were tried on the same folds, "
    "so they are a little optimistic. Brackets hold 95% intervals, which take examinations as independent."
)
_SIZES = {
    "under 6 mm": 6,
    "6 to 8 mm": 8,
    "8 to 15 mm": 15,
    "15 to 30 mm": 30,
    "30 mm or more": np.inf,
}
# The ACR's estimates of each category's fraction of all screens, and of its risk.
_ACR = {
    "2": ("45%", "under 1%"),
    "3": ("9%", "1 to 2%"),
    "4A": ("4%", "5 to 15%"),
    "4B": ("2%", "over 15%"),
}
# Pinsky et al., Annals of Internal Medicine 162 (2015): screens, false-positive rate and sensitivity.
_PINSKY = {"Baseline": (26_455, "12.8%", "84.9%"), "Later rounds": (48_671, "5.3%", "78.6%")}


class NlstEvaluation:
    """Cross-validates the outcome model. `cohort_fraction` of the trial's people are in `data`."""

    def __init__(
        self, nodules: Sequence[ReportedNodule], data: ScreeningData, cohort_fraction: float
    ) -> None:
        self._nodules, self._data, self._cohort_fraction = nodules, data, cohort_fraction
        self._cancer = data.select_per_examination(data.cancer)
        self._spline, self._boosted, later = _predict_out_of_fold(data)
        self._probability = self._combine_per_examination(self._spline)
        self._five_years = 1 - (1 - self._probability) * (1 - self._combine_per_examination(later))
        # An examination is represented by its nodule of highest probability.
        order = np.lexsort((-self._spline, data.examinations))
        likeliest = order[np.unique(data.examinations[order], return_index=True)[1]]
        self._worst = [nodules[n] for n in likeliest]
        self._baseline = np.array([nodule.change == "baseline" for nodule in self._worst])
        counts = Counter(nodule.examination for nodule in nodules)
        self._brock = self._get_examination_max(
            [_compute_brock_score(nodule, counts[nodule.examination]) for nodule in nodules]
        )
        self._rank = self._get_examination_max(
            [rank_category(assign_lung_rads_category(nodule)) for nodule in nodules]
        )

    def build_tables(self) -> Iterator[ReportTable]:
        """Yield the tables of the model card's NLST section."""
        yield from (
            self._build_discrimination_table(),
            self._build_calibration_table(),
            self._build_triage_table(),
            self._build_lung_rads_table(),
            self._build_positive_screen_table(),
            self._build_model_form_table(),
        )

    def _combine_per_examination(self, logits: Array) -> Array:
        return combine_examination_probabilities(special.expit(logits), self._data.examinations)

    def _get_examination_max(self, values: Sequence[float]) -> Array:
        maxima = np.full(len(self._cancer), -np.inf)
        np.maximum.at(maxima, self._data.examinations, values)
        return maxima

    def _build_discrimination_table(self) -> ReportTable:
        scores = {
            "Perinode's outcome model": self._probability,
            "Brock, the worst nodule": self._brock,
            "Lung-RADS": self._rank,
            "Longest diameter": self._get_examination_max(
                [nodule.long_axis_mm or 0 for nodule in self._nodules]
            ),
        }
        parts = (np.ones_like(self._baseline), self._baseline, ~self._baseline)
        return ReportTable(
            "Discrimination",
            ("AUC", "All", "Baseline", "Later rounds"),
            [
                (
                    name,
                    *(statistics.estimate_auc(score[part], self._cancer[part]) for part in parts),
                )
                for name, score in scores.items()
            ],
            f"{len(self._cancer):,} examinations of {len(set(self._data.patients)):,} people, "
            f"{self._cancer.sum()} of them followed by a cancer.",
        )

    def _build_calibration_table(self) -> ReportTable:
        sizes = np.array([nodule.mean_diameter_mm for nodule in self._worst], float)
        size_groups = np.where(np.isnan(sizes), -1, np.digitize(sizes, list(_SIZES.values())))
        types, changes = (
            np.array([getattr(nodule, n) or "" for nodule in self._worst])
            for n in ("type", "change")
        )
        groups = {
            "All": np.ones_like(self._baseline),
            **{name: size_groups == n for n, name in enumerate(_SIZES)},
            **{name.replace("_", "-"): types == name for name in get_args(NoduleType)},
            **{name: changes == name for name in get_args(ReportedChange)},
        }
        rows = [
            (
                name.capitalize(),
                *_format_calibration(self._cancer[group], self._probability[group]),
                f"{special.expit(self._brock[group]).mean():.1%}",
            )
            for name, group in groups.items()
            if self._cancer[group].any()
        ]
        subsolid = np.isin(types, ("part_solid", "non_solid"))
        ever = self._cancer | self._data.select_per_examination(self._data.later_cancer)
        rows.append(
            (
                "Subsolid, in five years",
                *_format_calibration(ever[subsolid], self._five_years[subsolid]),
                "-",
            )
        )
        header = (
            "Likeliest nodule",
            "Examinations",
            "Observed",
            "Expected",
            "Expected over observed",
        )
        return ReportTable("Calibration", (*header, "Brock expects"), rows)

    def _build_triage_table(self) -> ReportTable:
        classes = get_args(Triage)
        triages = map(triage_reported_nodule, self._nodules, special.expit(self._spline).tolist())
        worst = self._get_examination_max([classes.index(triage) for triage in triages])
        rows = [
            (f"`{name}`", *self._format_group_fractions(worst == n))
            for n, name in enumerate(classes)
        ]
        return ReportTable(
            "Three classes",
            ("Worst nodule", "Share of examinations", "Share of cancers", "Cancer rate"),
            rows,
            "Examinations without a nodule are not in the table.",
        )

    def _format_group_fractions(self, group: Array) -> tuple[str, str, str]:
        rate = statistics.estimate_proportion(self._cancer[group])
        return (
            f"{group.mean():.1%}",
            f"{self._cancer[group].sum() / self._cancer.sum():.1%}",
            f"{rate.value:.1%} ({rate.low:.1%} to {rate.high:.1%})" if rate else "-",
        )

    def _build_lung_rads_table(self) -> ReportTable:
        screens = self._cohort_fraction * _PINSKY["Baseline"][0]
        rows = []
        for category, (acr_fraction, acr_risk) in _ACR.items():
            group = self._rank == rank_category(category)
            at_baseline = f"{(group & self._baseline).sum() / screens:.1%}"
            rows.append(
                (
                    category,
                    *self._format_group_fractions(group),
                    acr_risk,
                    at_baseline,
                    acr_fraction,
                )
            )
        return ReportTable(
            "Lung-RADS v2022",
            (
                "Category",
                "Share of examinations",
                "Share of cancers",
                "Cancer rate",
                "ACR's risk",
                "Share of all baseline screens",
                "ACR's share",
            ),
            rows,
            "The table has no cores, so a part-solid nodule's is taken as half of it, and growing only if "
            "it became denser. A stable nodule is taken to have had its scans at 3 and 9 months, an "
            "uncertain one goes by the baseline rows, and `growing` stands for over 1.5 mm. Categories 0, "
            "1 and 4X cannot be told. The share of 2 is far below the ACR's because NLST recorded no "
            "nodule under 4 mm. The rates of 2 and 3 run above the ACR's because they count a person's cancer "
            "anywhere in the lungs over two years, and the ACR's are those of the finding.",
        )

    def _build_positive_screen_table(self) -> ReportTable:
        positive, rows = self._rank >= rank_category("3"), []
        for (name, published), part in zip(
            _PINSKY.items(), (self._baseline, ~self._baseline), strict=True
        ):
            cancer = self._cancer[part]
            false_positive_rate = (positive[part] & ~cancer).sum() / (
                self._cohort_fraction * published[0] - cancer.sum()
            )
            rows.append(
                (
                    name,
                    f"{false_positive_rate:.1%}",
                    published[1],
                    f"{positive[part][cancer].mean():.1%}",
                    published[2],
                )
            )
        return ReportTable(
            "Lung-RADS 3 or more as a positive screen",
            ("Screens", "False-positive rate", "Published", "Sensitivity", "Published"),
            rows,
            "Published by Pinsky et al. (Annals of Internal Medicine 162, 2015) for the whole trial under "
            "version 1.0. That version rounded to whole millimetres, which made 5.5 mm positive and "
            "explains most of the gap at baseline. They counted cancers within one year, not two.",
        )

    def _build_model_form_table(self) -> ReportTable:
        forms = {
            "Monotone splines, as shipped": self._spline,
            "Monotone boosting": self._boosted,
            "Their average": (self._spline + self._boosted) / 2,
        }
        rows = []
        for name, logits in forms.items():
            probability = self._combine_per_examination(logits)
            p = statistics.compute_delong_p(probability, self._probability, self._cancer)
            rows.append(
                (
                    name,
                    statistics.estimate_auc(probability, self._cancer),
                    f"{log_loss(self._cancer, probability):.4f}",
                    f"{p:.3f}",
                )
            )
        return ReportTable(
            "Forms of the model", ("Form", "AUC", "Log loss", "p against splines"), rows
        )


def _compute_brock_score(nodule: ReportedNodule, count: int) -> float:
    if nodule.long_axis_mm is None:
        return -10
    upper = None if nodule.lobe is None else nodule.lobe.endswith("upper")
    factors = nodule.factors.replace(nodule_count=count, upper_lobe=upper)
    return compute_brock_logit(
        nodule.long_axis_mm, nodule.nodule_type, nodule.margin == "spiculated", factors
    )


def _format_calibration(cancer: Array, probability: Array) -> tuple[str, str, str, str]:
    count, expected = int(cancer.sum()), probability.sum()
    # The exact interval of a Poisson count.
    upper_count, lower_count = stats.gamma.ppf([0.975, 0.025], [count + 1, count])
    ratio = f"{expected / count:.2f} ({expected / upper_count:.2f} to {expected / lower_count:.2f})"
    return f"{len(cancer):,}", f"{cancer.mean():.1%}", f"{probability.mean():.1%}", ratio


def _predict_out_of_fold(data: ScreeningData) -> Array:
    """Return each nodule's logit from the splines, from boosting, and for the later years."""
    folds, logits = assign_patient_folds(data.patients), np.zeros((3, len(data.cancer)))
    for fold in range(FOLD_COUNT):
        training, held_out = data.select_rows(folds != fold), folds == fold
        input_means = training.input_means
        weights = fit_weights(training, input_means, training.cancer)
        rows = build_design_matrix(data.inputs[held_out], input_means)
        logits[:, held_out] = [
            rows @ weights,
            _predict_with_boosting(training, weights, rows),
            rows @ fit_later_weights(training.select_rows(~training.cancer), input_means),
        ]
    return logits


def _predict_with_boosting(training: ScreeningData, weights: Array, held_out_rows: Array) -> Array:
    """Fit monotone boosting, dividing each cancer among its nodules as the splines would."""
    knots, inputs = len(KNOTS_MM), training.inputs.shape[1]

    def select_inputs(rows: Array) -> Array:
        return np.column_stack([rows[:, :knots] @ np.log(KNOTS_MM), rows[:, knots:inputs]])

    rows = build_design_matrix(training.inputs, training.input_means)
    squares = np.logaddexp(0, rows @ weights) ** 2
    sample_weights = squares / np.bincount(training.examinations, squares)[training.examinations]
    # Size, a spiculated margin, and the change terms.
    constraints = np.zeros(1 + inputs - knots, int)
    constraints[[0, 5]], constraints[-7:] = 1, (0, -1, 1, 0, 1, 1, -1)
    trees = HistGradientBoostingClassifier(
        learning_rate=0.05,
        max_iter=150,
        max_depth=3,
        min_samples_leaf=50,
        monotonic_cst=constraints,
        early_stopping=False,
    )
    trees.fit(select_inputs(rows), training.cancer, sample_weight=sample_weights)
    return np.asarray(trees.decision_function(select_inputs(held_out_rows)))
