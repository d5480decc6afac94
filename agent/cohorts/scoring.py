"""`perinode score` and `perinode features`: one output row for each input row."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from agent.cohorts.batch import BatchRunner
from agent.cohorts.images import load_image, write_mask
from agent.cohorts.table import read_cohort
from agent.reporting.text import findings as findings_text
from agent.reporting.text.reason_messages import format_reason
from agent.tabular.writer import write_rows
from cadcore.analysis.clinical_context import get_age_exemption
from cadcore.analysis.observations import derive_uid
from cadcore.analysis.scoring import classify_nodule, score_nodule
from cadcore.errors import InputError
from cadcore.features.catalogue import CATALOGUE
from cadcore.models import load_models
from cadcore.risk.characteristics import CHARACTERISTICS
from cadcore.training.cases import Case, FeatureExtractor

OutputRow = dict[str, Any]
SCORE_COLUMNS = (
    *"""nodule_id patient_id tracking_uid source position_mm type volume_mm3 long_axis_mm
    short_axis_mm probability triage lung_rads change doubling_time_days mean_diameter_mm
    solid_core_mm mass_mg mean_hu calcification pleural_contact outline_confidence probability_low
    probability_high brock""".split(),  # noqa: SIM905
    *CHARACTERISTICS,
    *("drivers", "reasons", "assumed", "model", "error", "lobe", "five_year_probability"),
)


@dataclass(frozen=True)
class _CaseScorer:
    extractor: FeatureExtractor
    mask_directory: Path | None

    def __call__(self, case: Case) -> OutputRow:
        if self.mask_directory and (
            Path(case.nodule_id).name != case.nodule_id or "\\" in case.nodule_id
        ):
            raise InputError("`nodule_id` has a slash, so it cannot be the file name of a mask")
        models, nodule = load_models(self.extractor.model_directory), self.extractor(case)
        scored = score_nodule(
            nodule.segmentation,
            models.risk,
            nodule.case.factors,
            nodule.context,
            location=nodule.location,
        )
        classification, risk = classify_nodule(scored, models.risk), scored.risk
        if self.mask_directory:
            write_mask(
                nodule.segmentation.mask,
                case.image,
                self.mask_directory / f"{case.nodule_id}.nii.gz",
            )
        row = {
            **dict(scored.size),
            "nodule_id": case.nodule_id,
            "patient_id": case.patient_id,
            "tracking_uid": derive_uid(f"{case.patient_id} {case.nodule_id}"),
            "source": "reader",
            "position_mm": list(scored.size.position_mm),
            "type": scored.type,
            "change": "baseline",
            "lobe": nodule.location and nodule.location.lobe,
            "outline_confidence": nodule.segmentation.confidence,
            "model": ", ".join(models.identity.values()),
        }
        if exemption := get_age_exemption(case.factors):
            return row | {
                "reasons": f"No probability, class or Lung-RADS, because {format_reason(exemption)}"
            }
        return row | {
            "probability": risk.probability,
            "probability_low": risk.interval[0],
            "probability_high": risk.interval[1],
            "brock": risk.brock,
            "five_year_probability": risk.five_year_probability,
            "triage": classification.triage,
            "lung_rads": classification.lung_rads,
            **{name: rated.rating for name, rated in scored.characteristics.items()},
            "drivers": findings_text.format_risk_contributions(risk),
            "reasons": ". ".join(map(format_reason, classification.reasons)),
            "assumed": "; ".join(map(format_reason, risk.assumed)),
        }


def score_cohort(
    cohort_path: Path,
    output_path: Path,
    mask_directory: Path | None = None,
    model_directory: Path | None = None,
    use_masks: bool = False,
    worker_count: int | None = None,
    force: bool = False,
) -> tuple[int, dict[str, str]]:
    """Write SCORE_COLUMNS for each nodule. Return the success count, and errors by nodule ID.

    `use_masks` takes the `mask` column instead of segmenting, and `force` skips the nodule check.
    """
    cases, row_errors = read_cohort(cohort_path)
    extractor = FeatureExtractor(
        load_image,
        load_models(model_directory).risk.features,
        model_directory,
        use_masks,
        force=force,
    )
    if mask_directory:
        mask_directory.mkdir(parents=True, exist_ok=True)
    return _write_results(
        cohort_path,
        output_path,
        SCORE_COLUMNS,
        _CaseScorer(extractor, mask_directory),
        cases,
        BatchRunner(worker_count, row_errors),
    )


@dataclass(frozen=True)
class _FeatureExporter:
    extractor: FeatureExtractor

    def __call__(self, case: Case) -> OutputRow:
        values = {
            name: float(f"{value:.7g}")
            for name, value in self.extractor(case).features.items()
            if name in CATALOGUE and np.isfinite(value)
        }
        return {"nodule_id": case.nodule_id, "patient_id": case.patient_id, **values}


def export_features(
    cohort_path: Path, output_path: Path, use_masks: bool = False, worker_count: int | None = None
) -> tuple[int, dict[str, str]]:
    """Write every feature of each nodule. Return the success count, and errors by nodule ID."""
    cases, row_errors = read_cohort(cohort_path)
    exporter = _FeatureExporter(FeatureExtractor(load_image, list(CATALOGUE), use_masks=use_masks))
    return _write_results(
        cohort_path,
        output_path,
        ("nodule_id", "patient_id", *CATALOGUE, "error"),
        exporter,
        cases,
        BatchRunner(worker_count, row_errors),
    )


def _write_results(
    cohort_path: Path,
    output_path: Path,
    columns: Sequence[str],
    function: Any,
    cases: Sequence[Case],
    runner: BatchRunner,
) -> tuple[int, dict[str, str]]:
    if output_path.resolve() == cohort_path.resolve():
        raise InputError(f"--out {output_path} would overwrite the cohort table")
    row_errors = [{"nodule_id": name, "error": error} for name, error in runner.errors.items()]

    def iter_rows() -> Iterator[OutputRow]:
        for result, case in zip(runner.map(function, cases, "Analysing"), cases, strict=True):
            if isinstance(result, InputError):
                runner.errors[case.nodule_id] = str(result)
                result = {
                    "nodule_id": case.nodule_id,
                    "patient_id": case.patient_id,
                    "error": str(result),
                }
            yield result
        yield from row_errors

    write_rows(output_path, columns, iter_rows())
    return len(cases) + len(row_errors) - len(runner.errors), runner.errors
