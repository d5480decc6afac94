"""Loads the shipped models, or a site's own model directory."""

import hashlib
import json
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

from pydantic import ValidationError

from cadcore.detection.detector import DETECTOR_FILES, Detector
from cadcore.errors import InputError
from cadcore.imaging.geometry import Volume
from cadcore.risk.model import OUTCOME_NETWORK_FEATURE, RiskModel
from cadcore.risk.outcome import OutcomeModel
from cadcore.segmentation.point_segmenter import NoduleClassifier, PointSegmenter
from cadcore.segmentation.segmenter import Segmenter
from cadcore.tracking.repeatability import Repeatability

SHIPPED_MODEL_DIRECTORY = Path(__file__).parent
RISK_FILE = "risk.json"
OUTCOME_FILE = "outcome.json"
SEGMENTER_FILE = "segmenter.onnx"
NODULE_CLASSIFIER_FILE = "clicks.onnx"
OUTCOME_NETWORK_FILE = "outcome-network.onnx"
SEGMENTER_PATIENTS_FILE = "segmenter-patients.json"
DETECTOR_PATIENTS_FILE = "finder-patients.json"
REPEATABILITY_FILE = "repeatability.json"


@dataclass(frozen=True)
class Models:
    """A model directory, loaded lazily. Any file that it lacks comes from the shipped one."""

    directory: Path

    def resolve_path(self, name: str) -> Path:
        """Return the path of the file `name` in this directory, or else in the shipped one."""
        return (
            self.directory / name
            if (self.directory / name).exists()
            else SHIPPED_MODEL_DIRECTORY / name
        )

    @cached_property
    def segmenter(self) -> Segmenter:
        """The segmentation network."""
        return Segmenter(self.resolve_path(SEGMENTER_FILE))

    @cached_property
    def point_segmenter(self) -> PointSegmenter:
        """The segmenter combined with the nodule classifier."""
        return PointSegmenter(
            self.segmenter, NoduleClassifier(self.resolve_path(NODULE_CLASSIFIER_FILE))
        )

    @cached_property
    def outcome_network(self) -> NoduleClassifier | None:
        """The fine-tuned network, if the image model takes its logit."""
        if OUTCOME_NETWORK_FEATURE not in self.risk.domain.features:
            return None
        if not (path := self.directory / OUTCOME_NETWORK_FILE).exists():
            raise InputError(f"{path} is missing, and {RISK_FILE} in that directory needs it")
        return NoduleClassifier(path)

    def compute_network_features(self, scan: Volume, mask: Volume) -> dict[str, float]:
        """Return the fine-tuned network's logit for the nodule `mask` by feature name, if there is one."""
        if self.outcome_network is None:
            return {}
        return {OUTCOME_NETWORK_FEATURE: self.outcome_network.predict_logit(scan, mask)}

    @cached_property
    def detector(self) -> Detector:
        """The nodule and mass detector."""
        return Detector(*map(self.resolve_path, DETECTOR_FILES))

    @cached_property
    def segmenter_patients(self) -> set[str]:
        """The hashed IDs of the segmenter's training patients."""
        return set(json.loads(self.resolve_path(SEGMENTER_PATIENTS_FILE).read_bytes()))

    @cached_property
    def detector_patients(self) -> set[str]:
        """The hashed IDs of the detector's training patients; the segmenter's if it lists none."""
        patients_path = self.resolve_path(DETECTOR_FILES.candidate_classifier).with_name(
            DETECTOR_PATIENTS_FILE
        )
        return (
            set(json.loads(patients_path.read_bytes()))
            if patients_path.exists()
            else self.segmenter_patients
        )

    @cached_property
    def repeatability(self) -> Repeatability:
        """The segmenter's measurement error limits."""
        return Repeatability.model_validate_json(self.resolve_path(REPEATABILITY_FILE).read_bytes())

    @cached_property
    def outcome(self) -> OutcomeModel:
        """The outcome model: always the shipped one, since every image model is fitted on top of it."""
        return OutcomeModel.model_validate_json(
            (SHIPPED_MODEL_DIRECTORY / OUTCOME_FILE).read_bytes()
        )

    @cached_property
    def risk(self) -> RiskModel:
        """The image model."""
        try:
            return RiskModel.model_validate_json(self.resolve_path(RISK_FILE).read_bytes())
        except ValidationError as error:
            first_error = error.errors()[0]
            raise InputError(
                f"{self.resolve_path(RISK_FILE)} is not a model that this release can read: "
                f"{'.'.join(map(str, first_error['loc']))} {first_error['msg']}"
            ) from None

    @cached_property
    def outcome_identity(self) -> str:
        """The outcome model's name and file hash."""
        return f"NLST {_hash_file(SHIPPED_MODEL_DIRECTORY / OUTCOME_FILE)}"

    @cached_property
    def identity(self) -> dict[str, str]:
        """Each model's name and file hash. The keys are public in findings.json."""
        return {
            "outline": self.segmenter.identity,
            "clicks": self.point_segmenter.classifier.identity,
            "risk": f"{self.risk.recipe} {_hash_file(self.resolve_path(RISK_FILE))} on {self.outcome_identity}",
        }


def _hash_file(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()[:8]


@cache
def load_models(directory: Path | None = None) -> Models:
    """Return the cached models of `directory`, or the shipped ones."""
    if directory and not any(
        (directory / name).exists()
        for name in (
            RISK_FILE,
            SEGMENTER_FILE,
            NODULE_CLASSIFIER_FILE,
            DETECTOR_FILES.candidate_classifier,
        )
    ):
        raise InputError(f"{directory} is not a model directory: it has no {RISK_FILE}")
    return Models(directory or SHIPPED_MODEL_DIRECTORY)
