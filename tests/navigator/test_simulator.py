"""The navigation graph, the topological map, the simulator and the expert."""

import csv

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse.csgraph import dijkstra

from gsvln.navigator.data.episodes import Episode
from gsvln.navigator.environment.actions import STOP
from gsvln.navigator.environment.expert import Expert
from gsvln.navigator.environment.graph import BatchedNavGraph, NumpyNavGraph
from gsvln.navigator.environment.simulator import Simulator
from gsvln.shared import geometry
from gsvln.shared.data import DataDirectory
from gsvln.shared.graphs import Graph

CPU = torch.device("cpu")
NODE_COUNT = 14


def make_graph(positions_m, edges):
    poses = np.tile(np.eye(4), (len(positions_m), 1, 1))
    poses[:, :3, 3] = positions_m
    adjacent = np.zeros((len(positions_m), len(positions_m)), bool)
    adjacent[tuple(np.array(edges).T)] = True
    np.fill_diagonal(adjacent, False)
    return Graph("scan", tuple(map(str, range(len(positions_m)))), poses, adjacent | adjacent.T)


def make_random_graph(rng):
    return make_graph(rng.uniform(0, 9, (NODE_COUNT, 3)), rng.integers(NODE_COUNT, size=(24, 2)))


def make_episode(path, heading=0.0):
    return Episode("0", "scan", "", path, heading)


def test_candidates_match_mattersim_on_every_edge(samples):
    data = DataDirectory(samples / "vln")
    nav_graph = BatchedNavGraph([data.graph(scan) for scan in data.scan_ids], CPU)
    node_ids = [(graph.scan, viewpoint) for graph in nav_graph.graphs for viewpoint in graph.viewpoints]
    candidates = nav_graph.get_candidates(torch.arange(len(node_ids)))
    offsets_m = candidates.offsets_m[candidates.valid].numpy()
    sources = candidates.valid.nonzero()[:, 0]
    targets = candidates.nodes[candidates.valid]
    edges = [(*node_ids[source], node_ids[target][1]) for source, target in zip(sources, targets, strict=True)]
    with (samples / "mattersim" / "candidates.csv").open() as file:
        expected = {tuple(row[:3]): row[3:] for row in list(csv.reader(file))[1:]}

    assert len(edges) == len(expected) == 42_936
    views, headings, elevations, lengths_m = np.array([expected[edge] for edge in edges], dtype=float).T
    assert (candidates.views[candidates.valid].numpy() == views).all()
    assert np.abs(np.angle(np.exp(1j * (geometry.compute_heading(offsets_m) - headings)))).max() < 1e-3
    assert np.abs(geometry.compute_elevation(offsets_m) - elevations).max() < 1e-3
    assert np.abs(np.linalg.norm(offsets_m, axis=1) - lengths_m).max() < 1e-3


def assert_shortest_known_paths(topological_map, row, graph):
    edge_lengths_m = np.linalg.norm(graph.positions_m[:, None] - graph.positions_m, axis=-1) * graph.adjacent
    nodes = topological_map.nodes[row, topological_map.is_observed[row]].numpy()
    current_slot = int(topological_map.current_slot[row])
    is_visited = np.isin(np.arange(NODE_COUNT), topological_map.nodes[row, topological_map.is_visited[row]])
    assert set(nodes) == set(np.flatnonzero(is_visited | graph.adjacent[is_visited].any(0)))
    expected_m = dijkstra(edge_lengths_m * is_visited[:, None], indices=nodes[current_slot])[nodes]
    assert topological_map.distances_m[row, current_slot, : len(nodes)].numpy() == pytest.approx(expected_m, abs=1e-4)
    for slot, predecessor in enumerate(topological_map.predecessors[row, current_slot, : len(nodes)].tolist()):
        if slot != current_slot:
            last_edge_m = edge_lengths_m[nodes[predecessor], nodes[slot]]
            assert expected_m[predecessor] + last_edge_m == pytest.approx(expected_m[slot])


@given(st.integers(0, 1000))
def test_the_topological_map_has_the_shortest_paths_through_visited_nodes(seed):
    rng = np.random.default_rng(seed)
    graph = make_random_graph(rng)
    simulator = Simulator(BatchedNavGraph([graph], CPU), [make_episode((node,)) for node in range(3)], max_moves=8)
    while simulator.moves_left:
        topological_map = simulator.observe().topological_map
        for row in range(3):
            assert_shortest_known_paths(topological_map, row, graph)
        simulator.move(torch.tensor([rng.integers(count) for count in topological_map.is_observed.sum(1)]))


@given(st.integers(0, 1000), st.booleans())
def test_numpy_and_pytorch_give_the_same_maps_and_teacher_actions(seed, follows_path):
    rng = np.random.default_rng(seed)
    graph = make_random_graph(rng)
    goal = int(rng.choice(np.flatnonzero(np.isfinite(graph.distances_m[0]))))
    episode = make_episode(tuple(graph.find_shortest_path(0, goal)), heading=rng.uniform(0, 6))
    random_choices = rng.integers(100, size=8)

    def run_episode(nav_graph):
        simulator = Simulator(nav_graph, [episode], len(random_choices))
        expert = Expert.from_episodes([episode], nav_graph, nav_graph.to_array([follows_path]))
        for choice in random_choices:
            topological_map = simulator.observe().topological_map
            action, expert = expert.get_teacher_action(topological_map, nav_graph)
            yield topological_map, action
            slots = [slot for slot in range(topological_map.is_observed.sum()) if slot != topological_map.current_slot]
            if not slots:
                return
            simulator.move(nav_graph.to_array([slots[choice % len(slots)]]))

    steps = zip(run_episode(NumpyNavGraph(graph)), run_episode(BatchedNavGraph([graph], CPU)), strict=True)
    for (numpy_map, numpy_action), (torch_map, torch_action) in steps:
        assert numpy_action.tolist() == torch_action.tolist()
        slots = slice(int(torch_map.is_observed.sum()))
        for name, expected in vars(torch_map).items():
            slot_axis_count = 1 if name == "positions_m" else expected.ndim - 1
            index = (0, *[slots] * slot_axis_count)
            np.testing.assert_allclose(getattr(numpy_map, name)[index], expected[index], atol=1e-4, err_msg=name)


def run_expert(path, follows_path, detour=()):
    """Return the nodes that the expert visits after `detour`, on a square of side 2 with a tail at node 2."""
    positions_m = [(0, 0, 0), (0, 2, 0), (2, 2, 0), (2.1, 0, 0), (4, 2, 0)]
    nav_graph = BatchedNavGraph([make_graph(positions_m, [(0, 1), (1, 2), (2, 3), (3, 0), (2, 4)])], CPU)
    expert = Expert.from_episodes([make_episode(path)], nav_graph, torch.tensor([follows_path]))
    simulator = Simulator(nav_graph, [make_episode(path)], max_moves=12)
    visited_nodes = []
    for step in range(simulator.moves_left):
        topological_map = simulator.observe().topological_map
        visited_nodes.append(int(topological_map.current_node))
        action, expert = expert.get_teacher_action(topological_map, nav_graph)
        if action == STOP:
            break
        simulator.move((topological_map.nodes == detour[step]).max(1).indices if step < len(detour) else action - 1)
    return visited_nodes


def test_the_goal_expert_takes_the_shortest_path_from_the_current_node():
    assert run_expert((0, 3, 2, 4), follows_path=False) == [0, 1, 2, 4]
    assert run_expert((0, 1, 2, 4), follows_path=False, detour=[3]) == [0, 3, 2, 4]


@pytest.mark.parametrize("path", [(0, 1, 2, 3, 0), (0, 1, 2, 4, 2, 1), (0, 1, 0, 1, 2)])
def test_the_path_expert_follows_loops_and_passes_through_its_goal(path):
    assert run_expert(path, follows_path=True) == list(path)


def test_the_path_expert_rejoins_the_path_after_a_detour():
    assert run_expert((0, 1, 2, 4), follows_path=True, detour=[3, 2]) == [0, 3, 2, 4]


def test_the_heading_is_discretized_at_the_start_and_after_a_move():
    nav_graph = BatchedNavGraph([make_graph([(0, 0, 0), (3, 0.5, 0)], [(0, 1)])], CPU)
    simulator = Simulator(nav_graph, [make_episode((0,), heading=0.4)], max_moves=1)
    assert simulator.observe().topological_map.heading == pytest.approx(np.pi / 6)
    simulator.move(torch.tensor([1]))
    assert simulator.observe().topological_map.heading == pytest.approx(np.pi / 2)
