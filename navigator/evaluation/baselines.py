"""Baselines that ignore the instruction, and so give the chance level of the metrics."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from gsvln.navigator.data.episodes import NO_OBJECT, Episode
from gsvln.navigator.evaluation.metrics import ObjectVisibility
from gsvln.navigator.evaluation.predictions import Trajectory
from gsvln.shared.data import DataDirectory

RANDOM_MOVE_COUNT = 5  # the typical number of edges of an R2R path


def predict_stop(episodes: Sequence[Episode]) -> list[Trajectory]:
    """Return trajectories that stop at the start of `episodes`."""
    return [Trajectory(episode, episode.path[:1]) for episode in episodes]


def predict_random_walks(episodes: Sequence[Episode], data: DataDirectory, seed: int = 0) -> list[Trajectory]:
    """Return random walks for `episodes` on the graphs in `data`. A walk revisits a node only at a dead end."""
    rng = np.random.default_rng(seed)
    trajectories = []
    for episode in episodes:
        adjacent = data.graph(episode.scan).adjacent
        path = [episode.path[0]]
        for _ in range(RANDOM_MOVE_COUNT):
            neighbours = np.flatnonzero(adjacent[path[-1]]).tolist()
            if not neighbours:
                break
            unvisited_neighbours = [node for node in neighbours if node not in path]
            path.append(int(rng.choice(unvisited_neighbours or neighbours)))
        trajectories.append(Trajectory(episode, tuple(path)))
    return trajectories


def sample_random_objects(
    trajectories: Sequence[Trajectory], data: DataDirectory, visibility: ObjectVisibility, seed: int = 0
) -> list[Trajectory]:
    """Return `trajectories` with their objects replaced by a uniform sample of those visible at their last node."""
    rng = np.random.default_rng(seed)
    results = []
    for trajectory in trajectories:
        graph = data.graph(trajectory.episode.scan)
        object_ids = sorted(visibility.get_object_ids(graph.scan, graph.viewpoints[trajectory.path[-1]]))
        results.append(replace(trajectory, object_id=int(rng.choice(object_ids or [NO_OBJECT]))))
    return results
