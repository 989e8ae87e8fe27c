"""Conventions of headings, views and cube faces."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gsvln.shared import geometry


def test_heading_is_zero_along_y_and_increases_clockwise():
    offsets = np.array([[0, 1, 0], [1, 0, 1], [-1, 0, 0], [-1e-300, 1, 0]])
    assert geometry.compute_heading(offsets) == pytest.approx([0, np.pi / 2, 3 * np.pi / 2, 0])
    assert geometry.compute_elevation(offsets) == pytest.approx([0, np.pi / 4, 0, 0])


@given(heading=st.floats(0, 6.28), elevation=st.floats(-1.5, 1.5))
def test_a_view_rotation_has_the_requested_direction_and_no_roll(heading, elevation):
    rotation = geometry.compute_view_rotation(heading, elevation)
    assert rotation.T @ rotation == pytest.approx(np.eye(3), abs=1e-9)
    assert np.linalg.det(rotation) == pytest.approx(1)
    assert rotation[2, 0] == 0
    assert rotation[2, 1] < 0
    assert np.cos(geometry.compute_heading(rotation[:, 2]) - heading) == pytest.approx(1)
    assert geometry.compute_elevation(rotation[:, 2]) == pytest.approx(elevation, abs=1e-9)


def test_the_nearest_view_wraps_the_heading_and_clamps_the_elevation():
    assert geometry.find_nearest_view(geometry.VIEW_HEADINGS, geometry.VIEW_ELEVATIONS).tolist() == list(range(36))
    assert geometry.find_nearest_view(np.radians([350, 44]), np.radians([80, -16])).tolist() == [24, 1]


def test_cube_faces_follow_matterports_convention():
    u = 0.3
    v = -0.7
    expected_rays = [(-u, -1, -v), (-u, v, -1), (-1, v, u), (u, v, 1), (1, v, -u), (-u, 1, v)]
    assert geometry.CAMERA_FROM_FACE @ [u, v, 1] == pytest.approx(np.array(expected_rays))
