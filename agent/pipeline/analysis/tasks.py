"""The tasks that run in a worker. `analyze` runs the same three stages in one process."""

import gc
from dataclasses import replace
from pathlib import Path

from agent.dicom.pixels import prefetch_slices
from agent.dicom.results.source_images import load_standard_tables
from agent.dicom.series_selection import NoChestError
from agent.dicom.stack_builder import is_axial_slice, list_slices
from agent.pipeline.analysis.loading.study_loader import load_study
from agent.pipeline.analysis.measure import precompute_prior_anatomy, run_measurement
from agent.pipeline.analysis.render import render_revision
from agent.pipeline.analysis.requests import (
    FindingsRequest,
    MeasureRequest,
    MeasureResult,
    RenderRequest,
    RenderResult,
    StudyFiles,
)
from agent.pipeline.content_hash import compute_signature_digest
from cadcore.analysis import findings_builder
from cadcore.analysis.recommendations import build_final_recommendation
from cadcore.analysis.warm_up import load_and_compile
from cadcore.errors import InputError
from cadcore.findings import Findings
from cadcore.models import load_models

_precomputed_priors: list[tuple[Path | None, int]] = []


def warm_up(model: Path | None) -> None:
    """Load the models in the directory `model`, or the shipped ones, and compile the JIT functions."""
    load_and_compile(load_models(model))
    load_standard_tables()
    # These objects are permanent, and a garbage collection over them takes half a second.
    gc.freeze()


def prepare_study(request: MeasureRequest, are_priors_retrieved: bool) -> bool:
    """Decode one batch of the slices received so far, and segment the priors once they are retrieved.

    Returns whether slices remain.
    """
    if any(map(_decode_next_slices, request.priors)):
        return True
    # Without this check, each call would read the priors' anatomy again.
    priors = [(study.artifact_directory, len(study.headers)) for study in request.priors]
    if are_priors_retrieved and priors != _precomputed_priors:
        _precomputed_priors[:] = priors
        precompute_prior_anatomy(request)
    return _decode_next_slices(request.current)


def _decode_next_slices(study: StudyFiles) -> bool:
    slices = [slice_ref for slice_ref in list_slices(study.headers) if is_axial_slice(slice_ref)]
    return bool(study.decoded_directory and prefetch_slices(slices, study.decoded_directory))


def confirm_chest(request: MeasureRequest) -> None:
    """Raise `NoChestError` unless the study is a chest CT. A damaged chest CT passes."""
    try:
        load_study(request.current, load_models(request.model), request.today)
    except NoChestError:
        raise
    except InputError:
        return


def run_measure_task(request: MeasureRequest) -> MeasureResult:
    """Measure the study and its priors."""
    return run_measurement(request)[0]


def run_findings_task(request: FindingsRequest) -> Findings | None:
    """Build the findings, with their signature if they have one.

    Returns None if other models made the measurements, since the current ones may need other features.
    """
    if (findings := _build_unsigned_findings(request)) is None:
        return None
    signature = request.signatures and request.signatures.get(compute_signature_digest(findings))
    return findings.replace(signature=signature) if signature else findings


def _build_unsigned_findings(request: FindingsRequest) -> Findings | None:
    summary, series, factors = request.study.summary, request.study.series, request.context.factors
    if refusal := request.study.refusal:
        return Findings(
            study_uid=summary.study_uid,
            acquired=summary.acquired,
            purpose=request.context.purpose,
            refusal=refusal,
            final=build_final_recommendation(summary, request.context),
            interpretation=request.context.interpretation,
        )
    models = load_models(request.model)
    if not models.identity.items() <= summary.models.items():
        return None
    birth_date, age = series.patient.known_birth_date or request.birth_date, series.age
    # A birth date on or after the scan, or 125 years or more before it, is a placeholder.
    if (
        birth_date
        and summary.acquired
        and 0 < (years := (summary.acquired.date() - birth_date).days / 365.25) < 125
    ):
        age = int(years)
    factors = factors.replace(age=age, sex=series.patient.sex or factors.sex)
    return findings_builder.build_findings(
        summary, request.nodules, replace(request.context, factors=factors), models
    )


def run_render_task(request: RenderRequest) -> RenderResult:
    """Write the objects of a revision."""
    return render_revision(request)
