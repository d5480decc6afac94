"""Change against measurement error."""

from datetime import datetime, timedelta

import pytest

from cadcore.findings import Measurement, Timepoint
from cadcore.tracking.change import classify_change
from cadcore.tracking.growth import make_growth_comparator
from cadcore.tracking.repeatability import Repeatability


def make_timepoint(day, volume, reliable=True):
    acquired = datetime(2020, 1, 1) + timedelta(day)
    if isinstance(volume, str):
        return Timepoint(study_uid=str(day), acquired=acquired, presence=volume)
    required = [name for name, field in Measurement.model_fields.items() if field.is_required()]
    sizes = dict.fromkeys(required, 1) | {
        "position_mm": (0, 0, 0),
        "calcification": "none",
    }
    size = Measurement(**sizes | {"volume_mm3": volume, "mass_mg": volume})
    return Timepoint(
        study_uid=str(day),
        acquired=acquired,
        presence="present",
        measurement=size,
        reliable=reliable,
    )


@pytest.mark.parametrize(
    ("history", "change", "doubling_days"),
    [
        ([(0, 100)], "baseline", None),
        ([(0, 100), (365, 124)], "stable", None),
        ([(0, 100), (365, 76)], "stable", None),
        ([(0, 100), (365, 70)], "shrinking", None),
        ([(0, 100), (200, 200)], "growing", 200),
        ([(0, 100), (10, 200)], "growing", None),
        ([(0, 100), (365, 120), (730, 141)], "growing", 1473),
        # Growth counts on the first scan that shows it, and on a repeat within the month.
        ([(0, 100), (365, 200), (455, 204)], "stable", None),
        ([(0, 100), (365, 200), (375, 200)], "growing", 375),
        ([(0, 100), (365, 120), (730, 141), (1095, 141)], "stable", None),
        ([(0, 100), (365, 120), (730, 141), (1095, 165)], "growing", 1589),
        ([(0, "absent"), (365, 100)], "new", None),
        ([(0, "unknown"), (365, 100)], "uncertain", None),
        ([(0, 100), (365, "absent")], "resolved", None),
        ([(0, 100), (365, "unknown")], "uncertain", None),
        ([(0, 100, False), (365, 300)], "uncertain", None),
    ],
)
def test_change_requires_difference_beyond_measurement_error(history, change, doubling_days):
    repeatability = Repeatability(limits=[[(0.05, 0.05)] * 4] * 4)
    actual_change, growth, _ = classify_change(
        [make_timepoint(*timepoint) for timepoint in history], make_growth_comparator(repeatability)
    )
    assert (actual_change, growth and growth.doubling_time_days) == (change, doubling_days)
    if doubling_days:
        assert growth.doubling_interval_days[0] < doubling_days < growth.doubling_interval_days[1]
