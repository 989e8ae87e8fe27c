"""A capture's connectivity graph is generated from free space, and a user's edits to it are preserved."""

import json
from dataclasses import replace

import numpy as np
import pytest

from gsvln.preprocess.connectivity.free_space import build_walkable_graph, compute_surface_points
from gsvln.preprocess.connectivity.generated_graphs import write_generated_graph
from gsvln.preprocess.sources.equirect_source import EquirectSource
from gsvln.shared.data import DataDirectory
from gsvln.shared.errors import UserError
from gsvln.shared.files import read_json, write_json
from gsvln.shared.graph_io import read_graph, write_graph
from gsvln.shared.graphs import Graph

TRIANGLE_POSITIONS_M = np.array([[0, 0, 0], [2, 0, 0], [0, 2, 0]])


def make_edgeless_graph(positions_m):
    node_count = len(positions_m)
    poses = np.tile(np.eye(4), (node_count, 1, 1))
    poses[:, :3, 3] = positions_m
    return Graph("flat", tuple("abcdefg"[:node_count]), poses, np.zeros((node_count, node_count), bool))


def build_graph_around_boxes(graph, boxes):
    """Generate edges as if every viewpoint saw all of the solid `boxes`, and a floor 1.5 m below it."""
    grids_m = [np.mgrid[tuple(map(slice, min_corner, max_corner, [0.05] * 3))] for min_corner, max_corner in boxes]
    points_m = np.concatenate([grid_m.reshape(3, -1).T for grid_m in grids_m])
    floors_m = np.full(len(graph.viewpoints), -1.5)
    return build_walkable_graph(graph, lambda node: points_m - graph.positions_m[node], floors_m)


def get_edge_names(graph):
    return {graph.viewpoints[start] + graph.viewpoints[end] for start, end in np.argwhere(np.triu(graph.adjacent))}


def test_edges_cross_doors_and_low_obstacles_but_no_wall_table_or_ceiling():
    positions_m = np.array([[0, 0, 0], [2, 0, 0], [0, 2, 0], [2, 2, 0], [0, -2, 0], [0.2, 0, 3], [9, 0, 0]], float)
    north_wall = ([1, 0.5, -1.5], [1.1, 4, 1])
    south_wall = ([1, -3, -1.5], [1.1, -0.5, 1])
    lintel = ([1, -3, 0.5], [1.1, 0.5, 1])
    table = ([1.6, 0.8, -0.8], [2.4, 1.2, -0.7])
    rug = ([-0.5, 0.5, -1.5], [0.5, 1.5, -1.35])
    graph = build_graph_around_boxes(make_edgeless_graph(positions_m), [north_wall, south_wall, lintel, table, rug])
    edges = get_edge_names(graph)
    assert {edge for edge in edges if "g" not in edge} == {"ab", "ac", "ae"}  # "ce" passes through a.
    assert {"bg", "dg"} <= edges  # Long edges join otherwise disconnected components.


def test_the_graph_of_the_sample_house_contains_its_walkable_pairs(samples):
    source = EquirectSource(DataDirectory(samples / "house"))
    scan = source.load_scan("house")

    def load_points(node):
        return compute_surface_points(source.read_rgbd(scan.get_viewpoint(node))[0])

    graph = build_walkable_graph(scan.graph, load_points, np.full(18, np.nan))
    edges = get_edge_names(graph)
    expected_edges = {"".join(pair) for pair in read_json(samples / "house-edges.json")}
    assert len(expected_edges & edges) >= 0.9 * len(expected_edges)
    assert np.isfinite(graph.distances_m).all()
    assert not {"v01v03", "v01v04", "v00v04"} & edges  # The bedroom's partition wall separates these pairs.


def test_an_edited_graph_is_kept_until_the_positions_change_and_is_then_backed_up(tmp_path):
    def generate_graph(offset_m):
        graph = make_edgeless_graph(TRIANGLE_POSITIONS_M + offset_m)
        write_generated_graph(graph, tmp_path, lambda: build_graph_around_boxes(graph, [([5, 5, 0], [6, 6, 1])]))

    generate_graph(0)
    assert get_edge_names(DataDirectory(tmp_path).graph("flat")) == {"ab", "ac", "bc"}
    path = DataDirectory(tmp_path).get_graph_path("flat")
    nodes = read_json(path)
    nodes[0]["neighbours"].remove("b")
    write_json(path, nodes)
    with pytest.raises(UserError, match="b has an edge that its other end, a, lacks"):
        DataDirectory(tmp_path).graph("flat")
    nodes[1]["neighbours"].remove("a")
    write_json(path, nodes)
    generate_graph(0)
    assert get_edge_names(DataDirectory(tmp_path).graph("flat")) == {"ac", "bc"}
    generate_graph(1)
    assert read_json(path.with_name(f"{path.name}.1")) == nodes
    assert read_json(path) != nodes


TRIANGLE = make_edgeless_graph(TRIANGLE_POSITIONS_M)
OPEN_TRIANGLE = replace(TRIANGLE, adjacent=~np.eye(3, dtype=bool))
WALLED_TRIANGLE = replace(TRIANGLE, adjacent=np.array([[0, 1, 1], [1, 0, 0], [1, 0, 0]], bool))


def rotate_cameras(graph):
    return replace(graph, world_from_camera=graph.world_from_camera * [-1, -1, 1, 1])


def update_graph(maps_directory, graph, **options):
    write_generated_graph(replace(graph, adjacent=TRIANGLE.adjacent), maps_directory, lambda: graph, **options)
    return DataDirectory(maps_directory).graph("flat")


@pytest.mark.parametrize(
    ("graph", "options"),
    [
        (OPEN_TRIANGLE, {"inputs": "other depth"}),
        (OPEN_TRIANGLE, {"rebuild": True}),
        (rotate_cameras(OPEN_TRIANGLE), {}),
    ],
)
def test_an_unedited_graph_is_regenerated_when_its_inputs_change(tmp_path, graph, options):
    update_graph(tmp_path, WALLED_TRIANGLE)
    write_generated_graph(TRIANGLE, tmp_path, lambda: pytest.fail("the inputs are unchanged"))
    assert update_graph(tmp_path, graph, **options).fingerprint == graph.fingerprint
    assert len(list((tmp_path / "connectivity").iterdir())) == 1


@pytest.mark.parametrize("edit", [lambda text: json.dumps(json.loads(text)[::-1]), lambda text: text[:-9]])
def test_an_edited_graph_survives_new_inputs_and_a_rebuild(tmp_path, edit):
    update_graph(tmp_path, WALLED_TRIANGLE)
    path = DataDirectory(tmp_path).get_graph_path("flat")
    edited_text = edit(path.read_text())
    path.write_text(edited_text)
    graph = rotate_cameras(OPEN_TRIANGLE)
    for options in ({}, {"inputs": "other depth", "inputs_changed": True}, {"rebuild": True}):
        write_generated_graph(graph, tmp_path, lambda: graph, **options)
        assert path.read_text() == edited_text
    assert read_graph(path.with_name(f"{path.name}.generated"), "flat").fingerprint == graph.fingerprint


@pytest.mark.parametrize(
    ("previous", "graph", "options", "retained_suffix"),
    [
        (WALLED_TRIANGLE, OPEN_TRIANGLE, {"rebuild": True}, ""),
        (WALLED_TRIANGLE, OPEN_TRIANGLE, {"inputs_changed": True}, ".1"),
        (WALLED_TRIANGLE, rotate_cameras(OPEN_TRIANGLE), {}, ".1"),
        (TRIANGLE, OPEN_TRIANGLE, {}, ".1"),
    ],
)
def test_a_graph_without_a_record_is_never_lost(tmp_path, previous, graph, options, retained_suffix):
    path = DataDirectory(tmp_path).get_graph_path("flat")
    write_graph(path, previous)
    previous_text = path.read_text()
    assert get_edge_names(update_graph(tmp_path, graph, **options)) == get_edge_names(
        graph if retained_suffix else previous
    )
    assert path.with_name(path.name + retained_suffix).read_text() == previous_text


def test_a_graph_without_a_record_that_equals_the_generated_one_is_regenerated_when_its_inputs_change(tmp_path):
    write_graph(DataDirectory(tmp_path).get_graph_path("flat"), WALLED_TRIANGLE)
    update_graph(tmp_path, WALLED_TRIANGLE)
    assert get_edge_names(update_graph(tmp_path, OPEN_TRIANGLE, inputs="other depth")) == {"ab", "ac", "bc"}
