"""The speaker's inputs: sampling of new paths, and the observations along a batch of paths."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from gsvln.navigator.batches import gather_rows
from gsvln.navigator.data.episodes import NO_OBJECT, Episode
from gsvln.navigator.data.feature_store import FeatureStore
from gsvln.navigator.environment.graph import BatchedNavGraph, Candidates
from gsvln.navigator.environment.topological_map import discretize_heading
from gsvln.navigator.model.observation import Observation
from gsvln.navigator.model.packing import StepIndex
from gsvln.shared.errors import UserError
from gsvln.shared.records import Objects

LENGTH_PERCENTILES = (1, 99)  # The range of the training paths' lengths from which new paths are sampled.
END_OF_PATH = -2  # Differs from every node index, and from the padding of candidates.


@dataclass(frozen=True)
class PathBatch:
    """The observations along a batch of paths, with a row for every viewpoint of every path."""

    obs: Observation
    """The only candidate of a row is the path's next node."""
    is_target: Bool[Tensor, "row object"] | None
    """Marks the target object in the rows of the goals. None for a task without objects."""

    @classmethod
    def from_episodes(
        cls,
        episodes: Sequence[Episode],
        graph: BatchedNavGraph,
        store: FeatureStore,
        is_mirrored: Bool[Tensor, " path"],
        feature_mask: Float[Tensor, "path width"],
    ) -> "PathBatch":
        """Gather the observations along the ground-truth paths of `episodes`.

        Args:
            episodes: The episodes, whose instructions are not read.
            graph: The connectivity graphs of their scans.
            store: The features of the nodes of `graph`.
            is_mirrored: Whether to flip an episode horizontally.
            feature_mask: The feature dropout mask, which is constant along a path.
        """
        rows = []
        for path_index, episode in enumerate(episodes):
            path = [graph.first_node[episode.scan] + node for node in episode.path]
            target = NO_OBJECT if episode.target is None else episode.target
            for step, (node, next_node) in enumerate(zip(path, [*path[1:], END_OF_PATH], strict=True)):
                rows.append((path_index, step, node, next_node, target))
        path_indices, steps, nodes, next_nodes, targets = torch.tensor(rows, device=graph.device).T

        candidates = graph.get_candidates(nodes)
        has_next_node, columns = (candidates.nodes == next_nodes[:, None]).max(1, keepdim=True)  # [row 1]
        moves = Candidates(
            has_next_node,
            gather_rows(candidates.nodes, columns),
            gather_rows(candidates.views, columns),
            gather_rows(candidates.offsets_m, columns),
        )

        # The agent faces along its previous move, or at step 0 along the episode's heading.
        east_m, north_m, _ = moves.offsets_m[:, 0].roll(1, 0).T
        start_headings = torch.tensor([episode.heading for episode in episodes], device=graph.device)[path_indices]
        headings = start_headings.where(steps == 0, torch.atan2(east_m, north_m))
        mirror_signs = 1 - 2 * is_mirrored[path_indices]
        orientation = torch.stack([discretize_heading(headings), mirror_signs], 1)  # [row 2]

        step_index = StepIndex(path_indices, steps, len(episodes), max(len(episode.path) for episode in episodes))
        features = store.gather_features(nodes)
        obs = Observation.from_candidates(features, moves, step_index, orientation, feature_mask[path_indices])
        if Objects not in store.records:
            return cls(obs, None)
        return cls(obs, (store.gather_object_ids(nodes) == targets[:, None]) & ~has_next_node)


def sample_episodes(
    train_episodes: Sequence[Episode],
    excluded_episodes: Collection[Episode],
    graph: BatchedNavGraph,
    store: FeatureStore,
    seed: int,
) -> Iterator[Episode]:
    """Yield an endless sequence of episodes on shortest paths, with empty instructions.

    No path repeats until all have been yielded.

    Args:
        train_episodes: The episodes whose range of lengths, in nodes and in metres, the new paths keep to.
        excluded_episodes: Validation episodes, whose endpoints and targets no new episode may have.
        graph: The graphs of the scans to sample from.
        store: The features of `graph`. If it has objects, every episode gets a target that is visible from its goal.
        seed: The random seed.
    """
    rng = np.random.default_rng(seed)
    scan_graphs = {scan_graph.scan: scan_graph for scan_graph in graph.graphs}
    endpoints = _list_endpoints(train_episodes, excluded_episodes, graph)
    min_node_count, max_node_count = np.percentile(
        [len(episode.path) for episode in train_episodes], LENGTH_PERCENTILES
    )
    excluded_targets = {(episode.scan, episode.target) for episode in excluded_episodes}
    object_ids = None
    if Objects in store.records:
        object_ids = store.gather_object_ids(torch.arange(graph.node_count, device=graph.device)).numpy(force=True)

    episode_count = 0
    while True:
        for index in rng.permutation(len(endpoints)):
            scan, start, goal = endpoints[index]
            target = None
            if object_ids is not None:
                allowed_targets = [
                    object_id
                    for object_id in object_ids[graph.first_node[scan] + goal].tolist()
                    if object_id != NO_OBJECT and (scan, object_id) not in excluded_targets
                ]
                if not allowed_targets:
                    continue
                target = int(rng.choice(allowed_targets))
            path = tuple(scan_graphs[scan].find_shortest_path(start, goal))
            if min_node_count <= len(path) <= max_node_count:
                heading = round(rng.uniform(0, math.tau), 3)
                yield Episode(f"spoken_{episode_count}", scan, "", path, heading, target)
                episode_count += 1
        if episode_count == 0:
            raise UserError(
                "the training scans have no path that is as long as those of the train split and is not reserved for "
                "validation. Add more scans."
            )


def _list_endpoints(
    train_episodes: Sequence[Episode], excluded_episodes: Collection[Episode], graph: BatchedNavGraph
) -> list[tuple[str, int, int]]:
    """List every (scan, start, goal) that is not excluded, at a geodesic distance typical of `train_episodes`."""
    distances_m = {scan_graph.scan: scan_graph.distances_m for scan_graph in graph.graphs}
    train_distances_m = [distances_m[episode.scan][episode.path[0], episode.path[-1]] for episode in train_episodes]
    min_distance_m, max_distance_m = np.percentile(train_distances_m, LENGTH_PERCENTILES)
    excluded_endpoints = {(episode.scan, episode.path[0], episode.path[-1]) for episode in excluded_episodes}
    return [
        (scan, start, goal)
        for scan, matrix_m in distances_m.items()
        for start, goal in np.argwhere((matrix_m >= min_distance_m) & (matrix_m <= max_distance_m)).tolist()
        if (scan, start, goal) not in excluded_endpoints
    ]
