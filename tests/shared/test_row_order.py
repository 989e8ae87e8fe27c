"""Graphs adopt the row order of their shards."""

from itertools import permutations

import numpy as np
import pytest

from gsvln.navigator.environment.tasks import TASKS, load_split
from gsvln.navigator.runs.fingerprints import hash_split, hash_split_by_name
from gsvln.shared.data import DataDirectory
from gsvln.shared.errors import UserError
from gsvln.shared.files import read_json, write_json
from gsvln.shared.graph_io import write_graph
from gsvln.shared.records import Objects, Tokens
from gsvln.shared.row_order import align_data
from gsvln.shared.store import write_shard
from gsvln.shared.store.directory import get_shard_path, open_shard
from tests.helpers.graph_files import permute_entries, shuffle_graphs


@pytest.mark.parametrize("task", TASKS)
def test_shuffled_graphs_keep_the_fingerprints_of_a_split(houses, data, noise_maps, task):
    shuffle_graphs(data)
    aligned_data = align_data(DataDirectory(data), noise_maps)
    expected, actual = (
        hash_split(load_split(source, TASKS[task], "val_unseen"), source, noise_maps, [Tokens, Objects])
        for source in (houses, aligned_data)
    )
    assert DataDirectory(data).graph("house1").viewpoints != houses.graph("house1").viewpoints
    assert actual == expected


def test_hashes_by_name_ignore_the_node_order_and_follow_the_episodes(houses, data):
    shuffle_graphs(data)
    shuffled_data = DataDirectory(data)
    expected = hash_split_by_name(load_split(houses, TASKS["reverie"], "val_unseen"), houses, has_objects=True)
    episodes = load_split(shuffled_data, TASKS["reverie"], "val_unseen")
    assert hash_split_by_name(episodes[::-1], shuffled_data, has_objects=True) == expected
    assert hash_split_by_name(episodes[1:], shuffled_data, has_objects=True)["episodes"] != expected["episodes"]


def test_reversed_lines_with_neighbours_by_name_give_the_same_graph(houses, noise_maps, tmp_path):
    aligned_data = align_data(DataDirectory(connectivity_dir=tmp_path), noise_maps)
    path = aligned_data.get_graph_path("house0")
    write_graph(path, houses.graph("house0"))
    write_json(path, read_json(path)[::-1])
    assert aligned_data.graph("house0").fingerprint == houses.graph("house0").fingerprint


def test_a_graph_with_other_viewpoints_is_rejected_with_their_names(data, noise_maps):
    aligned_data = align_data(DataDirectory(data), noise_maps)
    entries = read_json(aligned_data.get_graph_path("house0"))
    entries[0]["included"] = False
    write_json(aligned_data.get_graph_path("house0"), entries)
    with open_shard(noise_maps, "house0") as shard, pytest.raises(UserError, match=entries[0]["image_id"]):
        shard.validate_graph(aligned_data.graph("house0"))


SMALL_GRAPHS = {
    "pair": ([(0, 0), (1, 0)], [(0, 1)]),
    "triangle": ([(0, 0), (1, 0), (0, 1)], [(0, 1), (1, 2), (0, 2)]),
    "square": ([(0, 0), (1, 0), (1, 1), (0, 1)], [(0, 1), (1, 2), (2, 3), (0, 3)]),
    "corridor": ([(0, 0), (1, 0), (2, 0), (3, 0), (4, 0)], [(0, 1), (1, 2), (2, 3), (3, 4)]),
}


@pytest.mark.parametrize("shape", SMALL_GRAPHS)
def test_no_permutation_is_misread_with_or_without_its_columns(tmp_path, shape):
    positions_m, edges = SMALL_GRAPHS[shape]
    nodes = range(len(positions_m))
    entries = [
        {
            "image_id": f"v{node}",
            "included": True,
            "pose": [1, 0, 0, x, 0, 1, 0, y, 0, 0, 1, 0, 0, 0, 0, 1],
            "unobstructed": [(node, other) in edges or (other, node) in edges for other in nodes],
        }
        for node, (x, y) in enumerate(positions_m)
    ]
    expected_adjacency = [entry["unobstructed"] for entry in entries]
    write_shard(get_shard_path(tmp_path, shape), shape, [f"v{node}" for node in nodes], np.zeros((len(nodes), 3)))

    def read_adjacency(file_entries):
        aligned_data = align_data(DataDirectory(connectivity_dir=tmp_path), tmp_path)
        write_json(aligned_data.get_graph_path(shape), file_entries)
        return aligned_data.graph(shape).adjacent.tolist()

    for order in permutations(nodes):
        permuted_entries = permute_entries(entries, order)
        assert read_adjacency(permuted_entries) == expected_adjacency
        stale_entries = [entries[node] for node in order]
        if stale_entries != permuted_entries:
            with pytest.raises(UserError, match="`unobstructed` is positional"):
                read_adjacency(stale_entries)
