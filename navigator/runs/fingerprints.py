"""Content hashes of the inputs of a run or a result, which do not depend on file locations or file formats."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from gsvln.navigator.data.episodes import Episode, has_ground_truth
from gsvln.navigator.data.feature_store import RecordType
from gsvln.shared.boxes import BoxAnnotations
from gsvln.shared.data import DataDirectory
from gsvln.shared.files import compute_fingerprint
from gsvln.shared.graphs import Graph
from gsvln.shared.records import Objects
from gsvln.shared.store import list_tiers
from gsvln.shared.store.directory import open_shards


def hash_episodes(episodes: Sequence[Episode]) -> str:
    """Hash the content and the order of `episodes`."""
    digest = hashlib.sha256()
    for episode in episodes:
        values = (episode.id, episode.scan, episode.instruction, episode.path, episode.heading, episode.target)
        digest.update(repr(values).encode())
    return digest.hexdigest()[:16]


def hash_graphs(data: DataDirectory, scans: Sequence[str]) -> dict[str, str]:
    """Return the fingerprints of the graphs of `scans` in `data`, by scan."""
    return {scan: data.graph(scan).fingerprint for scan in scans}


def hash_split(
    episodes: Sequence[Episode], data: DataDirectory, maps: Path, record_types: Sequence[RecordType]
) -> dict[str, str]:
    """Hash every input that determines a policy's trajectories and metrics on a split.

    Args:
        episodes: The split.
        data: The data directory with its graphs and boxes.
        maps: The directory of the shards.
        record_types: The records that the policy reads.
    """
    scans = sorted({episode.scan for episode in episodes})
    shards = open_shards(maps, scans, list_tiers(record_types))
    hashes = {
        "episodes": hash_episodes(episodes),
        "graphs": compute_fingerprint(hash_graphs(data, scans)),
        "maps": compute_fingerprint([shard.hash_records(record_types) for shard in shards]),
    }
    if Objects in record_types and has_ground_truth(episodes):
        hashes["boxes"] = _hash_boxes(data, map(data.graph, scans))
    return hashes


def hash_split_by_name(episodes: Sequence[Episode], data: DataDirectory, has_objects: bool) -> dict[str, str]:
    """Return hashes of a split's episodes, graphs and boxes that do not depend on the order of nodes or episodes.

    They compare splits whose shards have different row orders, and so different node indices.

    Args:
        episodes: The split, with node indices into the graphs of `data`.
        data: The data directory that the split was read from.
        has_objects: Whether to hash REVERIE's boxes too.
    """
    graphs = [data.graph(scan) for scan in sorted({episode.scan for episode in episodes})]
    sorted_graphs = {graph.scan: graph.reorder_nodes(sorted(graph.viewpoints)) for graph in graphs}
    renumbered_episodes = []
    for episode in sorted(episodes, key=lambda episode: episode.id):
        viewpoints = [data.graph(episode.scan).viewpoints[node] for node in episode.path]
        path = tuple(map(sorted_graphs[episode.scan].node, viewpoints))
        renumbered_episodes.append(replace(episode, path=path))
    hashes = {
        "episodes": hash_episodes(renumbered_episodes),
        "graphs": compute_fingerprint({scan: graph.fingerprint for scan, graph in sorted_graphs.items()}),
    }
    if has_objects and has_ground_truth(episodes):
        hashes["boxes"] = _hash_boxes(data, sorted_graphs.values())
    return hashes


def _hash_boxes(data: DataDirectory, graphs: Iterable[Graph]) -> str:
    boxes = BoxAnnotations(data)
    keys = [(graph.scan, viewpoint) for graph in graphs for viewpoint in graph.viewpoints]
    return compute_fingerprint([[vars(box) for box in boxes.read_boxes(*key)] for key in keys])


def describe_map_sources(maps: Path, scans: Sequence[str], record_types: Sequence[RecordType]) -> dict[str, Any]:
    """Return the fingerprint, the settings and the input fingerprints of `scans` for the tiers of `record_types`."""
    tiers = list_tiers(record_types)
    descriptions: dict[str, Any] = {tier: {"scans": {}} for tier in tiers}
    for shard in open_shards(maps, scans, tiers):
        for tier, description in descriptions.items():
            description["fingerprint"] = shard.read_attribute(tier, "fingerprint")
            description["settings"] = shard.read_settings(tier)
            description["scans"][shard.scan] = shard.read_attribute(tier, "inputs_fingerprint")
    return descriptions
