"""The requests and results that pass between the node and a worker: paths and records, no volumes.

The node imports this module and not the analysis, which keeps its memory small and its start fast.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date
from pathlib import Path
from typing import Annotated

from pydantic import Field

from agent.config import Output
from agent.db.json_schemas import VersionedSchema
from agent.dicom.header import Header, SeriesAttributes, SopReference
from agent.network.interfaces import Payload
from agent.storage.artifacts import ArtifactFile
from cadcore.analysis.clinical_context import ClinicalContext
from cadcore.analysis.observations import KnownNodule, NumberedNodule, ObservedNodule, ScanSummary
from cadcore.base_model import FrozenModel
from cadcore.findings import Findings, OperatingPoint, PriorStudy, Signature
from cadcore.seeds import Seed


class NotReadyError(Exception):
    """The study cannot be measured yet, because more images may arrive."""


class ImagesRequiredError(Exception):
    """The study cannot be measured again without its purged images."""


@dataclass(frozen=True)
class StudyFiles:
    """What a worker needs to load one study."""

    study_uid: str
    headers: tuple[Header, ...]
    # Seeds from users' input and not from annotation files.
    seeds: tuple[Seed, ...] = ()
    # Without these directories, nothing is retained or cached.
    artifact_directory: Path | None = None
    cache_directory: Path | None = None
    decoded_directory: Path | None = None
    # Newest first.
    artifacts: tuple[ArtifactFile, ...] = ()
    # How many images the archive holds of each series.
    expected_image_counts: dict[str, int] = field(default_factory=dict)
    is_receiving: bool = False
    # The scan date that a user has set.
    stated_date: date | None = None
    # It has an annotation or a decision, so it is compared regardless of the limit on priors.
    is_reviewed: bool = False
    needs_lobes: bool = True


@dataclass(frozen=True)
class MeasureRequest:
    """The input of the measurement stage. Without `operating_point`, the detector does not run."""

    current: StudyFiles
    today: date
    priors: Sequence[StudyFiles] = ()
    max_prior_count: int | None = None
    # Earlier studies that are only listed.
    excluded_priors: Sequence[PriorStudy] = ()
    # From the database, for images that state none.
    birth_date: date | None = None
    known_nodules: Sequence[KnownNodule] = ()
    model: Path | None = None
    operating_point: OperatingPoint | None = None
    # A study that has had a result is refused, not ignored, when its chest CT is withdrawn.
    has_result: bool = False


class MeasuredStudy(FrozenModel):
    """The stored study-level result of the measurement stage."""

    summary: ScanSummary
    refusal: str | None = None
    series: SeriesAttributes
    fingerprint: str | None = None
    # The key of the stack that was measured in this study and in each prior.
    series_uids: dict[str, str] = {}
    has_annotations: Annotated[bool, Field(alias="marked")] = False


MEASURED_STUDY_SCHEMA: VersionedSchema[MeasuredStudy] = VersionedSchema(MeasuredStudy)


@dataclass(frozen=True)
class MeasureResult:
    """The output of the measurement stage."""

    study: MeasuredStudy
    nodules: Sequence[ObservedNodule] = ()
    artifacts: Sequence[ArtifactFile] = ()


@dataclass(frozen=True)
class FindingsRequest:
    """The input of the findings stage."""

    study: MeasuredStudy
    nodules: Sequence[NumberedNodule]
    context: ClinicalContext
    # From the database, for images that state none.
    birth_date: date | None = None
    model: Path | None = None
    # By the digest of the findings that were signed.
    signatures: Mapping[str, Signature] = field(default_factory=dict)


@dataclass(frozen=True)
class PreviousRevision:
    """The latest stored revision of a study's result."""

    number: int
    findings: Findings
    series_uid: str | None
    payloads: Sequence[Payload]
    # It is withdrawn from the destinations, so even equal findings need a new revision.
    is_revoked: bool = False


@dataclass(frozen=True)
class RenderRequest:
    """The input of the render stage. `outputs` has one sequence for each destination."""

    findings: Findings
    study: MeasuredStudy
    files: Mapping[str, StudyFiles]
    output_directory: Path
    outputs: Sequence[Sequence[Output]]
    previous: PreviousRevision | None = None
    # The objects that a destination may hold of earlier revisions.
    predecessors: Sequence[SopReference] = ()
    # For HL7: the patient's issuer in the database, and whether a revision was sent as final.
    issuer: str = ""
    was_final_sent: bool = False
    # If it will be sent, a revision that is still current gets any object that is now requested.
    will_send: bool = False


@dataclass(frozen=True)
class RenderResult:
    """The output of the render stage."""

    payloads: Sequence[Payload] = ()
    # Otherwise they are further objects of the latest revision.
    is_revision: bool = False


def is_reportable(findings: Findings, study: MeasuredStudy) -> bool:
    """Return whether a first result is due: for an annotation, a nodule, a detector run or a sign-off."""
    if findings.final or findings.signature:
        return True
    if findings.refusal:
        return study.has_annotations
    return bool(findings.nodules or findings.unanalysed or study.summary.searched)
