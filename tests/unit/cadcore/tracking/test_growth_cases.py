"""Growth of a core, and growth by a radiologist's values, from measurements to the category."""

import pytest

from cadcore.findings import Measurement
from cadcore.tracking.corrections import scale_to_diameter
from cadcore.tracking.growth import has_mass_changed
from tests.support.screening.nodule_histories import (
    REPEATABILITY,
    assess_nodules,
    classify_timeline,
    make_cyst,
    make_ground_glass,
    make_history,
    make_part_solid,
    make_solid,
)

THIN, THICKER, THICK = ({"slice_mm": mm} for mm in (0.625, 1.25, 2.5))


def get_change_and_category(timeline):
    advice = assess_nodules("lung_rads", timeline, screening=True)
    return classify_timeline(timeline)[0], advice.examination.category


def make_measurement(mm) -> Measurement:
    return make_history({0: make_solid(mm)}).snapshots[0].size


@pytest.mark.parametrize(
    ("prior", "current", "expected"),
    [
        (make_part_solid(20, 3, **THIN), make_part_solid(20, 5.5, **THICKER), ("growing", "4B")),
        (make_ground_glass(20, **THIN), make_part_solid(20, 5, **THICKER), ("growing", "4B")),
        (make_ground_glass(20), make_part_solid(20, 2), ("uncertain", "4A")),
        (make_ground_glass(20), make_part_solid(20, 3.4), ("uncertain", "4A")),
        (make_ground_glass(17), make_part_solid(17, 7, reliable=False), ("growing", "4B")),
        (make_part_solid(20, 3, **THICK), make_part_solid(20, 4.8, **THIN), ("uncertain", "4B")),
        (make_part_solid(20, 4, **THIN), make_part_solid(20, 5.5, **THICKER), ("stable", "2")),
    ],
)
def test_core_increase_counts_on_any_protocol(prior, current, expected):
    assert get_change_and_category({0: prior, 12: current}) == expected


def test_unconfirmed_wall_increase_keeps_category_of_confirmed_one():
    prior = make_cyst(20, 3)
    assert get_change_and_category({0: prior, 12: make_cyst(20, 4.5)}) == ("growing", "4B")
    thick = {0: prior, 12: make_cyst(20, 4.5, **THICK)}
    assert get_change_and_category(thick) == ("uncertain", "4B")


@pytest.mark.parametrize(
    ("timeline", "expected"),
    [
        ({0: make_solid(5), 12: make_solid(5.2, corrected=make_solid(7.5))}, ("growing", "4A")),
        ({0: make_solid(7), 6: make_solid(7, corrected=make_solid(10))}, ("growing", "4B")),
        (
            {
                0: make_part_solid(20, 3),
                6: make_part_solid(20, 3, corrected=make_part_solid(20, 5.8)),
            },
            ("growing", "4B"),
        ),
        ({0: make_solid(7), 6: make_solid(7, corrected=make_solid(7.9))}, ("uncertain", "3")),
        ({0: make_solid(5), 12: make_solid(7.5, corrected=make_solid(5.1))}, ("stable", "2")),
        ({0: make_solid(7, corrected=make_solid(4)), 12: make_solid(7)}, ("growing", "4A")),
        # A correction of the prior alone does not hide the segmenter's increase.
        ({0: make_solid(5, corrected=make_solid(7)), 12: make_solid(7)}, ("growing", "4A")),
    ],
)
def test_correction_counts_for_change_and_category(timeline, expected):
    assert get_change_and_category(timeline) == expected


def test_corrected_growth_is_difference_of_reported_sizes():
    _, growth = classify_timeline(
        {0: make_solid(5), 12: make_solid(5.2, corrected=make_solid(7.5))}
    )
    assert (growth.diameter_mm, growth.is_volume_estimated) == (2.5, True)


def test_scale_to_diameter_scales_volume_and_mass_by_the_cube():
    size = make_measurement(5)
    scaled = scale_to_diameter(size.replace(mean_diameter_mm=10), 5)
    assert (scaled.volume_mm3, scaled.mass_mg) == (8 * size.volume_mm3, 8 * size.mass_mg)


def test_mass_is_not_compared_with_excess_mass():
    size = make_measurement(10)
    assert not has_mass_changed(size, size.replace(excess_mass_mg=size.mass_mg / 2), REPEATABILITY)
