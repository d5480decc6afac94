"""The file names and JSON keys of a model directory, which sites' trained models depend on."""

import json

import pytest

from cadcore.detection.detector import DETECTOR_FILES
from cadcore.models import NODULE_CLASSIFIER_FILE, SHIPPED_MODEL_DIRECTORY, load_models


def collect_keys(value):
    if isinstance(value, dict):
        return set(value).union(*map(collect_keys, value.values()))
    return set().union(*map(collect_keys, value)) if isinstance(value, list) else set()


@pytest.mark.parametrize(
    ("name", "aliased_keys"), [("risk", {"rater", "reach"}), ("outcome", {"usual"})]
)
def test_model_serializes_with_stored_keys(name, aliased_keys):
    stored = collect_keys(json.loads((SHIPPED_MODEL_DIRECTORY / f"{name}.json").read_bytes()))
    serialized = collect_keys(json.loads(getattr(load_models(), name).model_dump_json()))
    assert aliased_keys <= stored == serialized


def test_model_file_names_are_stable():
    expected = {"proposer.onnx", "judge.onnx", "masses.onnx", "clicks.onnx"}
    assert {*DETECTOR_FILES, NODULE_CLASSIFIER_FILE} == expected
