"""Merging instances across viewpoints that disagree in pose and in segmentation, and the confidences that follow."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gsvln import Maps
from gsvln.preprocess.query.confidence import ObjectMatcher
from gsvln.preprocess.query.object_boxes import MIN_BOX_SIDE_M, compute_object_boxes
from gsvln.preprocess.query.registration import refine_poses
from gsvln.preprocess.query.surface_points import SurfacePoints
from tests.helpers.ray_cast_shards import embed_labels, write_room_shard

POSITIONS_M = np.array([[0.0, 0, 1.5], [1, 0.5, 1.5], [2, -0.5, 1.5], [3, 0, 1.5], [1.5, 1.5, 1.5]])
PARTS = {
    "picture": ("picture", (1, 3.97, 1.2), (1.8, 4, 1.9)),
    "left half": ("sofa", (0, -3, 0), (1, -2.2, 0.8)),
    "right half": ("sofa", (1, -3, 0), (2, -2.2, 0.8)),
    "stain": ("toilet", (4.995, -0.3, 1), (5, 0.3, 1.6)),
}
# The first viewpoint splits the sofa, and takes a stain on the wall for an object.
SEGMENTATIONS = [[["picture"], ["left half"], ["right half"], ["stain"]]] + [
    [["picture"], ["left half", "right half"]]
] * 4


def make_position_errors(seed):
    errors_m = np.random.default_rng(seed).normal(0, 0.05, POSITIONS_M.shape)
    return errors_m - errors_m.mean(0)  # A common offset cannot be observed.


@pytest.fixture(scope="module", params=[0, 1])
def maps(clip, tmp_path_factory, request):
    directory = tmp_path_factory.mktemp("maps")
    return Maps(
        write_room_shard(clip, directory, PARTS, SEGMENTATIONS, POSITIONS_M, make_position_errors(request.param))
    )


def test_registration_recovers_the_positions(maps):
    with maps.shard("flat") as shard:
        poses = refine_poses(shard, SurfacePoints.from_shard(shard))
        assert np.abs(shard.positions_m - POSITIONS_M).max() > 0.04
    assert poses.positions_m == pytest.approx(POSITIONS_M, abs=0.015)


def test_fragments_are_joined_and_a_thin_object_keeps_a_thin_box(maps):
    objects = {item.name: item for item in maps.objects("flat")}
    assert len(objects["sofa"].instances) == 6
    assert objects["picture"].viewpoints == list("abcde")
    assert objects["picture"].low_m == pytest.approx(PARTS["picture"][1], abs=0.06)
    assert objects["picture"].high_m == pytest.approx(PARTS["picture"][2], abs=0.06)


def test_structural_surfaces_and_contradicted_instances_are_listed_only_on_request(maps, gsvln):
    listed_objects = maps.objects("flat")
    all_objects = maps.objects("flat", include_all=True)
    assert sorted(item.name for item in listed_objects) == ["picture", "sofa"]
    assert all_objects[:2] == listed_objects
    assert [item.id for item in all_objects] == list(range(len(all_objects)))
    assert {item.name for item in all_objects if item.status == "structure"} >= {"wall", "floor", "ceiling"}
    assert sum(len(item.instances) for item in all_objects) == len(maps.scores("a sofa", "flat"))
    assert "structure" not in gsvln("objects", maps.folder)[1]
    assert "structure" in gsvln("objects", maps.folder, "--include-all")[1]


def test_a_confirmed_object_has_a_higher_confidence_than_a_contradicted_one(maps):
    [sofa] = maps.query("a sofa", top=1)
    [toilet] = maps.query("a toilet", top=1)
    assert toilet.confidence < sofa.confidence < 0.995


def test_a_confidence_falls_with_the_number_of_objects_and_with_a_better_label(maps, clip):
    scorer = maps.get_text_scorer("flat")

    def compute_confidence(labels, text):
        return ObjectMatcher(scorer, embed_labels(clip, labels), np.full(len(labels), 0.05)).match_text(text)[0]

    assert compute_confidence(["piano"] * 40, "a piano") < compute_confidence(["piano"] * 2, "a piano")
    assert compute_confidence(["piano"] * 2, "a guitar") < 0.5 < compute_confidence(["piano"] * 2, "a piano")


@given(seed=st.integers(0, 1000), side_m=st.floats(0.3, 2))
def test_a_box_encloses_its_object_and_ignores_distant_outliers(seed, side_m):
    points_m = np.random.default_rng(seed).uniform(0, [side_m, side_m, 0], (500, 3))
    points_m[:10] += 5 * side_m
    low_m, high_m = compute_object_boxes(
        points_m, np.ones(500), np.zeros(500, bool), np.zeros(500, int), object_count=2
    )
    assert low_m[0] == pytest.approx([0, 0, -MIN_BOX_SIDE_M / 2], abs=0.04 * side_m)
    assert high_m[0] == pytest.approx([side_m, side_m, MIN_BOX_SIDE_M / 2], abs=0.04 * side_m)
    assert np.isnan(low_m[1]).all()
