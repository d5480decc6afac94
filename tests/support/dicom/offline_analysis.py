"""Runs the offline analysis without the `cli` fixture, so that module fixtures can use it."""

import json

from agent.pipeline.offline import analyze
from tests.support.dicom.files import save_datasets


def analyze_datasets(datasets, directory, *other_paths, outputs=(), **options):
    """Analyze from `directory`/ct into `directory`/out, and return `findings.json`."""
    paths = [save_datasets(datasets, directory / "ct"), *other_paths]
    analyze(paths, directory / "out", outputs=outputs, **options)
    return json.loads((directory / "out" / "findings.json").read_text())


def get_study_uids(image):
    """Return the attributes that put another series in the study and the frame of `image`."""
    return {keyword: image.get(keyword) for keyword in ("StudyInstanceUID", "FrameOfReferenceUID")}
