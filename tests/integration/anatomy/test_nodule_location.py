"""Lobes, and the distances to fissures, pleura and airways, on phantoms."""

import numpy as np
import pytest

from agent.demo.phantom import ChestPhantom
from cadcore.anatomy.chest_anatomy import segment_chest
from cadcore.anatomy.lobes import LOBE_LABELS, add_structure_distances, locate_nodule
from tests.integration.anatomy.helpers import (
    copy_plain_scan,
    get_coordinates,
    get_plain_anatomy,
    make_ball_mask,
)
from tests.support.caching import segment_chest_cached
from tests.support.factories import LOWER, UPPER, make_phantom, make_volume

ON_FISSURE = (80.0, 0.0, -10 / 0.6)


class ChestWithFissures:
    """A scan with planar fissures, its anatomy with and without them, and sample points."""

    def __init__(self):
        self.scan = scan = ChestPhantom().scan(1.25, 1.25)
        self.plain_anatomy = segment_chest(scan)
        x, y, z = get_coordinates(scan.grid)
        major, minor = 0.8 * y - 0.6 * z - 18 + 0.1 * abs(x), -z - 8
        on_fissure = (abs(major) < 0.7) | ((abs(minor) < 0.7) & (major < 0) & (x < 0))
        scan.voxels[on_fissure & (scan.voxels < -700)] += 150
        self.anatomy = segment_chest(scan)
        lobes = np.where(x < 0, np.where(major > 0, 3, 1 + (minor > 0)), 4 + (major > 0))
        is_clear = (scan.voxels < -780) & (scan.voxels > -920) & (abs(major) > 5) & (abs(minor) > 5)
        indices = np.random.default_rng(0).choice(np.argwhere(is_clear), 150)
        self.positions, self.lobe_labels = scan.grid.to_position(indices), lobes[tuple(indices.T)]


@pytest.fixture(scope="module")
def chest():
    return ChestWithFissures()


def test_lobe_follows_visible_fissures(chest):
    locations = [locate_nodule(chest.anatomy, position) for position in chest.positions]
    assert (
        np.mean([LOBE_LABELS[location.lobe] for location in locations] == chest.lobe_labels) > 0.97
    )
    assert np.mean([location.lobe_estimated for location in locations]) < 0.15


def test_lobe_is_estimated_without_visible_fissures(chest):
    assert all(
        locate_nodule(chest.plain_anatomy, position).lobe_estimated
        for position in chest.positions[:20]
    )


def test_location_on_fissure_names_both_lobes(chest):
    assert str(locate_nodule(chest.anatomy, ON_FISSURE)) in (
        "left upper or lower lobe",
        "left lower or upper lobe",
    )


def test_location_on_fissure_takes_supplied_lobe(chest):
    assert str(locate_nodule(chest.anatomy, ON_FISSURE, "left_lower")) == "left lower lobe"


@pytest.mark.parametrize(("offset_mm", "distance_mm"), [(0, 0), (10, 6)])
def test_location_has_distance_to_fissure(chest, offset_mm, distance_mm):
    centre = ON_FISSURE + offset_mm * np.array([0, 0.8, -0.6])
    mask = make_ball_mask(chest.scan.grid, centre, 4).crop_to_foreground()
    location = add_structure_distances(
        locate_nodule(chest.anatomy, centre), chest.anatomy, chest.scan, mask
    )
    assert location.fissure_seen and location.fissure_mm == pytest.approx(distance_mm, abs=1)


@pytest.mark.parametrize(
    ("centre", "pleura_mm", "in_airway"),
    [((-126, 0, -30), 8, False), ((-136, 0, -30), 0, False), ((5, 0, 90), 0, True)],
)
def test_location_has_pleural_distance_and_airway_membership(centre, pleura_mm, in_airway):
    scan, *_ = copy_plain_scan()
    mask = make_ball_mask(scan.grid, centre, 5)
    scan.voxels[mask.voxels] = 30
    anatomy = segment_chest(scan, with_fissures=False).replace(
        fissures=get_plain_anatomy().fissures
    )
    location = add_structure_distances(
        locate_nodule(anatomy, centre), anatomy, scan, mask.crop_to_foreground()
    )
    assert (location.pleura_mm, location.in_airway) == (pytest.approx(pleura_mm, abs=1), in_airway)


@pytest.mark.parametrize(
    ("position", "expected"),
    [(UPPER, ("upper", "right_upper", True)), (LOWER, ("lower", "left_lower", False))],
)
def test_location_in_half_size_chest_has_zone_and_lobe(position, expected):
    phantom = make_phantom()
    location = locate_nodule(
        segment_chest_cached(make_volume(phantom)), phantom.to_scan_position(position)
    )
    assert (location.zone, location.lobe, location.upper_lobe) == expected
