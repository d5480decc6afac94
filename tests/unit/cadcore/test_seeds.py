"""Each kind of seed accepts only its own fields, and gives its own segmentation request."""

import numpy as np
import pytest
from pydantic import TypeAdapter, ValidationError

from cadcore.analysis.nodule_measurement import SegmentationRequest
from cadcore.imaging.geometry import Grid, Volume
from cadcore.seeds import (
    AnnotationSeed,
    DecisionSeed,
    DetectorSeed,
    MaskCorrectionSeed,
    MatchCorrectionSeed,
    PointSeed,
    Seed,
)

ORIGIN = (0, 0, 0)
MASK = Volume(np.ones((2, 2, 2), bool), Grid.from_centre(ORIGIN, 1, (2, 2, 2)))
# Each seed, its source, and the options that its segmentation request has set.
CASES = [
    (PointSeed(position=ORIGIN), "reader", set()),
    (PointSeed(position=ORIGIN, force=True), "reader", {"skips_nodule_check"}),
    (AnnotationSeed(position=ORIGIN, mask=MASK), "reader", {"mask"}),
    (AnnotationSeed(position=ORIGIN, mask=MASK, product="CAD"), "finder", {"mask"}),
    (DetectorSeed(position=ORIGIN), "finder", set()),
    (DetectorSeed(position=ORIGIN, mask=MASK), "finder", {"mask", "is_mask_coarse"}),
    (MaskCorrectionSeed(position=ORIGIN, mask=MASK), "reader", {"mask"}),
    (
        MaskCorrectionSeed(position=ORIGIN, mask=MASK, is_separate=True),
        "reader",
        {"mask", "is_mask_final"},
    ),
    (MatchCorrectionSeed(position=ORIGIN, tracking_uid="1.2"), "reader", {"skips_nodule_check"}),
    (DecisionSeed(position=ORIGIN), "prior", {"skips_nodule_check"}),
]


@pytest.mark.parametrize(("seed", "source", "options"), CASES)
def test_seed_kind_sets_source_and_segmentation_options(seed, source, options):
    request = SegmentationRequest.from_seed(seed)
    assert seed.source == source
    assert {name for name, value in request if value} == {"position", *options}


@pytest.mark.parametrize("seed", [case[0] for case in CASES])
def test_seed_keeps_its_kind_through_json(seed):
    assert type(TypeAdapter(Seed).validate_json(seed.model_dump_json())) is type(seed)


def test_seed_rejects_field_of_another_kind():
    with pytest.raises(ValidationError, match="tracking_uid"):
        PointSeed(position=ORIGIN, tracking_uid="1.2")
