"""The parts of `make bench-buildings` that its results depend on."""

import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.buildings.__main__ import format_interval
from benchmarks.buildings.annotations import read_building
from benchmarks.buildings.perception import Detection, add_perception_noise, build_box_gaussians, shuffle_labels
from benchmarks.buildings.tuning import HELD_OUT_SCANS, write_tuning_data
from gsvln.navigator.environment.tasks import list_split_scans
from gsvln.preprocess.pooling import pool
from gsvln.shared.boxes import BoxAnnotations
from gsvln.shared.data import DataDirectory
from gsvln.shared.records import INSTANCE_GEOMETRY, Semantics

SCANS = list("abcdef")


def make_detection(label, low_m, high_m):
    return Detection(label, np.array(low_m, dtype=float), np.array(high_m, dtype=float))


def measure_interval_width(scores, control_scores=None):
    _, low, high = map(float, re.findall(r"[-+]?\d+\.\d", format_interval(SCANS, scores, control_scores)))
    return high - low


def test_pooled_tokens_recover_the_position_and_size_of_a_box():
    floor = make_detection("floor", (-3, -3, -1.5), (3, 3, -1.4))
    sofa = make_detection("sofa", (2, -1, -1.4), (3, 1, -0.6))
    gaussians, directions, solid_angles = build_box_gaussians([floor, sofa])

    tokens = pool(gaussians, Semantics(np.zeros((36, 2)), np.eye(2), directions, solid_angles))

    assert tokens.scene_geometry[0] == pytest.approx(-1.4, abs=0.01)
    assert (sofa.low_m - 0.01 <= tokens.instance_centres_m[1]).all()
    assert (tokens.instance_centres_m[1] <= sofa.high_m + 0.01).all()
    assert tokens.instance_geometry[1, INSTANCE_GEOMETRY.index("width_m")] == pytest.approx(2, abs=0.5)
    assert tokens.view_features[3, 1] > 0.5  # the downward view to the east
    assert tokens.view_features[9, 1] == 0  # the downward view to the west


@given(st.integers(0, 1000))
def test_shuffling_permutes_the_labels_and_preserves_the_boxes(seed):
    detections = [make_detection(str(index), [index] * 3, [index + 1] * 3) for index in range(12)]

    shuffled = shuffle_labels(detections, [], np.random.default_rng(seed))

    assert sorted(int(detection.label) for detection in shuffled) == list(range(12))
    assert [detection.low_m[0] for detection in shuffled] == list(range(12))
    assert [detection.label for detection in shuffled] != [detection.label for detection in detections]


def test_noise_matches_the_segmentation_and_classification_rates_of_the_default_preset():
    detections = [make_detection("bed", (0, 0, 0), (2, 1, 1))] * 4000

    noisy = add_perception_noise(detections, ["bed", "door"], np.random.default_rng(0))

    intact_labels = [detection.label for detection in noisy if detection.high_m[0] - detection.low_m[0] == 2]
    assert len(intact_labels) / len(detections) == pytest.approx(0.73, abs=0.03)
    assert intact_labels.count("bed") / len(detections) == pytest.approx(0.57, abs=0.03)


def test_intervals_include_scan_and_seed_variance_and_pair_the_scans():
    scores_by_scan = np.tile(10.0 * np.arange(6), (3, 1))
    scores_by_seed = np.tile(10.0 * np.arange(3)[:, None], 6)

    assert measure_interval_width(scores_by_scan) > 10
    assert measure_interval_width(scores_by_seed) > 10
    assert format_interval(SCANS, scores_by_scan + 2, scores_by_scan) == "+2.0 (+2.0 to +2.0)"
    assert measure_interval_width(scores_by_seed + 2, scores_by_seed) > 10


def test_the_tuning_splits_partition_the_training_scans(samples, tmp_path):
    data = DataDirectory(samples / "vln")

    tuning_data = write_tuning_data(data, tmp_path)

    assert list_split_scans(tuning_data, "val_unseen") == sorted(HELD_OUT_SCANS)
    assert sorted([*list_split_scans(tuning_data, "train"), *HELD_OUT_SCANS]) == list_split_scans(data, "train")


def test_the_visibility_rule_recalls_reveries_visible_objects(samples):
    data = DataDirectory(samples / "vln")
    boxes = BoxAnnotations(data)
    is_recalled = []
    for scan in data.scan_ids[::15]:
        building = read_building(data, scan)
        for node, viewpoint in enumerate(building.graph.viewpoints):
            visible_ids = building.object_ids[building.find_visible_objects(node)]
            expected_ids = {box.object_id for box in boxes.read_boxes(scan, viewpoint)}
            is_recalled += [object_id in visible_ids for object_id in expected_ids]
    assert np.mean(is_recalled) > 0.8
