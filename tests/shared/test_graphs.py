"""Parsing and validation of connectivity files."""

import numpy as np
import pytest

from gsvln.shared.errors import UserError
from gsvln.shared.files import read_json, write_json
from gsvln.shared.graph_io import read_graph


@pytest.fixture
def read_edited_graph(houses, tmp_path):
    """Return a function that reads house0's connectivity file with `edit_entry` applied to every entry."""

    def read_with_edit(edit_entry):
        entries = read_json(houses.get_graph_path("house0"))
        write_json(tmp_path / "graph.json", [edit_entry(entry) for entry in entries])
        return read_graph(tmp_path / "graph.json", "house0")

    return read_with_edit


def make_pose_edit(edit_pose):
    return lambda entry: entry | {"pose": edit_pose(np.reshape(entry["pose"], (4, 4))).ravel().tolist()}


def make_edges_edit(edit_edges):
    return lambda entry: entry | {"unobstructed": edit_edges(entry["unobstructed"])}


def clear_rotation(pose):
    return pose * [0, 0, 0, 1]


def convert_to_centimetres(pose):
    return np.column_stack([pose[:, :3], pose[:, 3] * [100, 100, 100, 1]])


@pytest.mark.parametrize(
    ("edit_entry", "expected_message"),
    [
        (make_pose_edit(lambda pose: pose.T), "may be transposed"),
        (make_pose_edit(lambda pose: clear_rotation(pose).T), "may be transposed"),
        (make_pose_edit(lambda pose: pose * [2, 2, 2, 1]), "scaled"),
        (make_pose_edit(lambda pose: pose * [-1, 1, 1, 1]), "mirrored"),
        (make_pose_edit(lambda pose: pose[:3]), "16 numbers"),
        (make_pose_edit(lambda pose: np.eye(4)), "same position"),
        (make_pose_edit(convert_to_centimetres), "not in metres"),
        (make_edges_edit(lambda edges: [str(edge).lower() for edge in edges]), "true or false"),
        (make_edges_edit(lambda edges: [True, *edges[1:]]), "its other end, .*, lacks"),
        (make_edges_edit(lambda edges: [*edges, False]), "an entry for each"),
        (lambda entry: entry | {"included": "false"}, 'has "false"'),
        (lambda entry: entry | {"image_id": "same"}, "same appears"),
        (lambda entry: None, "not a list of viewpoints"),
    ],
)
def test_an_invalid_graph_is_rejected_with_the_cause(read_edited_graph, edit_entry, expected_message):
    with pytest.raises(UserError, match=f"graph.json is not a connectivity graph: .*{expected_message}"):
        read_edited_graph(edit_entry)


def test_integer_booleans_and_nested_poses_give_the_same_graph(read_edited_graph, houses):
    def convert_entry(entry):
        pose = np.reshape(entry["pose"], (4, 4)).tolist()
        return entry | {"included": 1, "unobstructed": [int(edge) for edge in entry["unobstructed"]], "pose": pose}

    assert read_edited_graph(convert_entry).fingerprint == houses.graph("house0").fingerprint


def test_a_position_only_graph_has_the_same_distances(read_edited_graph, houses):
    graph = read_edited_graph(make_pose_edit(clear_rotation))
    assert np.array_equal(graph.distances_m, houses.graph("house0").distances_m)


def test_validating_rotations_names_the_file_and_the_position_only_viewpoint(read_edited_graph, houses):
    houses.graph("house0").validate_rotations()
    viewpoint = houses.graph("house0").viewpoints[1]
    edit_entry = make_pose_edit(clear_rotation)
    graph = read_edited_graph(lambda entry: edit_entry(entry) if entry["image_id"] == viewpoint else entry)
    with pytest.raises(UserError, match=f"graph.json: the pose of viewpoint {viewpoint} has no rotation"):
        graph.validate_rotations()
