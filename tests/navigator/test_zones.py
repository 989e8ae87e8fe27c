"""Tests of the spatial zones around local actions."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gsvln.navigator.data.feature_store import ViewpointFeatures
from gsvln.navigator.environment.graph import Candidates
from gsvln.navigator.model.observation import Observation
from gsvln.navigator.model.packing import StepIndex
from gsvln.navigator.model.zones import compute_named_zones
from gsvln.shared.records.tokens import INSTANCE_GEOMETRY, InstanceTokens

COORDINATES_M = st.floats(-6, 6, width=32)
POSITIONS_M = st.tuples(COORDINATES_M, COORDINATES_M, st.floats(-2, 2, width=32))
MOVES_M = POSITIONS_M.filter(lambda move_m: math.hypot(*move_m[:2]) > 0.1)
ANGLES = st.floats(0, 6)


def compute_zone_weights(move_m, centre_m, heading=0.0):
    """Return one instance's weights by zone name, for STOP and for one candidate. Its direction is north."""
    zeros = torch.zeros(1, 1).long()
    valid = torch.ones(1, 1).bool()
    directions = torch.tensor([[[0.0, 1, 0]]])
    sizes = torch.zeros(1, 1, len(INSTANCE_GEOMETRY))
    instances = InstanceTokens(None, directions, None, torch.tensor([[centre_m]]).float(), sizes)
    features = ViewpointFeatures({InstanceTokens: instances}, {InstanceTokens: valid})
    candidates = Candidates(valid, zeros, zeros, torch.tensor([[move_m]]).float())
    orientation = torch.tensor([[heading, 1]])
    obs = Observation.from_candidates(features, candidates, StepIndex(zeros[0], zeros[0], 1, 1), orientation, None)
    zones = compute_named_zones(obs)
    return [{name: float(weights[action]) for name, weights in zones.items()} for action in range(2)]


def rotate_clockwise(position_m, angle):
    x, y, z = position_m
    return x * math.cos(angle) + y * math.sin(angle), y * math.cos(angle) - x * math.sin(angle), z


def test_an_instance_to_the_south_is_right_of_an_eastward_move():
    _, move = compute_zone_weights((3, 0, 0), (2, -1.2, -0.5))
    assert move["right_of_path"] > 0.9
    assert move["left_of_path"] < 0.1
    assert move["on_path"] < 0.1


def test_an_instance_at_a_candidate_is_at_its_endpoint_and_ahead_of_stop():
    stop, move = compute_zone_weights((0, 4, 0), (0, 4, -0.5))
    assert move["at_endpoint"] > 0.9
    assert stop["beside_endpoint"] < 0.1
    assert stop["straight_ahead"] > 0.9


def test_an_instance_on_another_floor_is_not_at_the_endpoint():
    _, move = compute_zone_weights((0, 4, 0), (0, 4, -5))
    assert move["at_endpoint"] < 0.1


def test_an_instance_without_depth_is_located_by_its_direction():
    _, move = compute_zone_weights((0, 2, 0), [math.nan] * 3)
    assert move["straight_ahead"] > 0.9
    assert all(map(math.isfinite, move.values()))


@given(MOVES_M, POSITIONS_M, ANGLES, ANGLES)
def test_zone_weights_are_bounded_and_invariant_to_rotation(move_m, centre_m, heading, angle):
    original = compute_zone_weights(move_m, centre_m, heading)
    rotated = compute_zone_weights(rotate_clockwise(move_m, angle), rotate_clockwise(centre_m, angle), heading + angle)
    for original_weights, rotated_weights in zip(original, rotated, strict=True):
        assert original_weights == pytest.approx(rotated_weights, abs=1e-3)
        assert all(0 <= weight <= 1 for weight in original_weights.values())
