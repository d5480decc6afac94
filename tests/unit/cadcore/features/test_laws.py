"""Laws' texture energy."""

import numpy as np

from cadcore.features.texture import laws

IMAGE = np.random.default_rng(0).normal(-500, 100, (9, 9, 9))
CENTRE = np.pad([[[True]]], 4)


def test_laws_energy_has_one_value_per_kernel_class():
    assert len(laws.compute_energy(IMAGE, CENTRE)) == 34
    assert len(laws.compute_energy(IMAGE[4], CENTRE[4])) == 14


def test_laws_energy_is_invariant_to_right_angle_rotation():
    np.testing.assert_allclose(
        laws.compute_energy(np.rot90(IMAGE), CENTRE), laws.compute_energy(IMAGE, CENTRE), rtol=1e-3
    )
