"""Which detections are listed when there are too many."""

from types import SimpleNamespace

import pytest

from cadcore.detection import postprocessing


def make_detection(diameter_mm):
    """The score falls with the size, so that ranking by score would drop the largest."""
    measurement = SimpleNamespace(mean_diameter_mm=diameter_mm, volume_mm3=diameter_mm**3)
    return postprocessing.Detection(
        1 / measurement.volume_mm3, None, SimpleNamespace(measurement=measurement)
    )


@pytest.mark.parametrize(
    ("diameters_mm", "expected_count", "is_diffuse"),
    [([5] * 15, 15, False), ([*[5] * 15, 9], 6, True), ([*[5] * 5, *[25] * 4], 6, True)],
)
def test_detection_limit_keeps_largest_in_diffuse_disease(diameters_mm, expected_count, is_diffuse):
    detections = list(map(make_detection, diameters_mm))
    listed = postprocessing.select_reported_detections(detections)
    assert (len(listed), postprocessing.is_diffuse(detections)) == (expected_count, is_diffuse)
    assert listed[0].segmentation.measurement.mean_diameter_mm == max(diameters_mm)
