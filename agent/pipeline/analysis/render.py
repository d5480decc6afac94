"""The render stage: from findings to the files of a revision."""

from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from pydicom import Dataset

from agent.config import Output
from agent.dicom.header import SeriesAttributes, read_dataset
from agent.dicom.results.builder import build_results
from agent.dicom.results.source_images import ResultContext, make_study_dataset
from agent.dicom.series_selection import build_study_stacks, partition_study_objects
from agent.network.hl7.oru import build_oru_message
from agent.network.interfaces import Payload
from agent.pipeline.analysis.loading.anatomy_cache import load_retained_anatomy
from agent.pipeline.analysis.requests import PreviousRevision, RenderRequest, RenderResult
from agent.pipeline.content_hash import get_clinical_content
from agent.pipeline.payloads import write_dicom, write_message
from agent.reporting.outputs import list_object_names
from agent.runtime import clock
from agent.storage.artifacts import PatchReader
from cadcore.findings import Findings
from cadcore.parallel import map_parallel

_IDENTITY_KEYWORDS = (
    *("PatientID", "IssuerOfPatientID", "PatientName"),
    *("PatientBirthDate", "PatientSex", "AccessionNumber"),
)


def render_revision(request: RenderRequest) -> RenderResult:
    """Write a new revision, or only the missing objects if the previous revision is still current."""
    findings, study, previous = request.findings, request.study, request.previous
    revision_number, retained_names = previous.number + 1 if previous else 1, set[str]()
    requested_names = list_object_names(findings, request.outputs)
    if previous and _is_revision_current(previous, findings, study.series):
        existing_names = {payload.name for payload in previous.payloads}
        if not (request.will_send and (missing_names := requested_names - existing_names)):
            return RenderResult()
        # An SR references the SEG that was created with it, so both need a new revision.
        if not ("sr" in missing_names and "seg" in existing_names):
            revision_number, retained_names = previous.number, existing_names
    stacks = {
        uid: stack
        for uid, key in study.series_uids.items()
        for stack in build_study_stacks(
            partition_study_objects(request.files[uid].headers).matching
        )
        if stack.key == key
    }
    artifacts = [
        file
        for uid, series_uid in study.series_uids.items()
        for file in request.files[uid].artifacts
        if file.series_uid in (series_uid, None)
    ]
    current = request.files[findings.study_uid]
    result_context = ResultContext(
        findings,
        study.series,
        stacks,
        PatchReader(artifacts),
        load_retained_anatomy(current, study.series_uids[findings.study_uid]) if stacks else None,
        revision=revision_number,
        predecessors=() if retained_names else request.predecessors,
    )
    payloads = write_results(
        result_context, request.outputs, request.output_directory, excluded_names=retained_names
    )
    if "oru" not in retained_names and "oru" in requested_names:
        text = build_oru_message(
            findings,
            study.series,
            request.issuer,
            request.was_final_sent,
            clock.get_datetime().astimezone(),
        )
        payloads.append(write_message("oru", text, request.output_directory))
    return RenderResult(payloads, bool(payloads) and not retained_names)


def _is_revision_current(
    previous: PreviousRevision, findings: Findings, series: SeriesAttributes
) -> bool:
    """Return whether `previous` is valid, and has the same clinical content, series and identity."""
    if previous.is_revoked:
        return False
    if get_clinical_content(previous.findings) != get_clinical_content(findings):
        return False
    if previous.series_uid not in (None, series.series_uid):
        return False
    sent_path = next(
        (
            payload.path
            for payload in previous.payloads
            if payload.sop_uid and payload.path.exists()
        ),
        None,
    )
    if sent_path is None:
        return True
    sent_identity = _get_identity_values(read_dataset(sent_path.read_bytes()))
    return sent_identity == _get_identity_values(make_study_dataset(series))


def _get_identity_values(dataset: Dataset) -> list[str]:
    return [str(dataset.get(keyword) or "").strip() for keyword in _IDENTITY_KEYWORDS]


def write_results(
    result_context: ResultContext,
    outputs: Iterable[Sequence[Output]],
    output_directory: Path,
    with_png: bool = False,
    excluded_names: Collection[str] = (),
) -> list[Payload]:
    """Write the DICOM objects for each destination's `outputs`. `with_png` adds PNGs of captures."""
    payloads, images = [], []
    for result_object in build_results(result_context, list(outputs)):
        if result_object.name in excluded_names:
            continue
        payloads.append(write_dicom(result_object.name, result_object.dataset, output_directory))
        if result_object.image and with_png:
            images.append((result_object.image, payloads[-1].path.with_suffix(".png")))
    map_parallel(lambda pair: pair[0].save(pair[1], compress_level=1), images)
    return payloads
