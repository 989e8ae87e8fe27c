"""The metrics of R2R, R4R and REVERIE, with bootstrap confidence intervals. docs/evaluation.md defines them."""

import math
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from gsvln.navigator.data.episodes import Episode
from gsvln.navigator.environment.tasks import Task
from gsvln.navigator.evaluation.metric_names import METRICS
from gsvln.navigator.evaluation.predictions import Trajectory
from gsvln.shared.boxes import BoxAnnotations
from gsvln.shared.data import DataDirectory
from gsvln.shared.errors import UserError
from gsvln.shared.files import compute_fingerprint
from gsvln.shared.graphs import Graph

SUCCESS_DISTANCE_M = 3.0  # the distance threshold of a success
SUCCESS = "success"
NOT_SCORED = "not scored"
BOOTSTRAP_SAMPLE_COUNT = 1000
# The keys are the fingerprints of the episode ids of REVERIE v2's splits. The values are the fingerprints of the
# objects that v1's bounding boxes make visible in those splits' scans.
V1_BOXES_OF_V2 = {
    "f1be0936ac00e7e7": "c3d6457d33f81d17",
    "15f1f697e2a2ec86": "59b54dd896e0895f",
    "d068f3b99061c223": "3dd960b7a5d356f5",
}


class ObjectVisibility:
    """The ids of the objects that are visible from a viewpoint, cached from REVERIE's bounding boxes in `data`."""

    def __init__(self, data: DataDirectory) -> None:
        self._data = data
        self._boxes = BoxAnnotations(data)
        self._object_ids: dict[tuple[str, str], set[int]] = {}

    def get_object_ids(self, scan: str, viewpoint: str) -> set[int]:
        """Return the ids of the objects that are visible from `viewpoint` in `scan`."""
        if (scan, viewpoint) not in self._object_ids:
            if not self._object_ids:
                self._boxes.validate_present()
            self._object_ids[scan, viewpoint] = {box.object_id for box in self._boxes.read_boxes(scan, viewpoint)}
        return self._object_ids[scan, viewpoint]

    def list_scan_objects(self, scan: str) -> list[list[int]]:
        """Return the sorted ids of the visible objects for every viewpoint of `scan`."""
        return [sorted(self.get_object_ids(scan, viewpoint)) for viewpoint in self._data.graph(scan).viewpoints]


class Scorer:
    """The metrics of `task`, on the graphs and bounding boxes in `data`."""

    def __init__(self, data: DataDirectory, task: Task) -> None:
        self.data = data
        self.visibility = ObjectVisibility(data) if task.has_objects else None

    def validate_episodes(self, episodes: Sequence[Episode]) -> None:
        """Raise `UserError` if REVERIE's bounding boxes are missing, or do not belong to `episodes`."""
        if not self.visibility:
            return
        self.validate_version(episodes)
        object_ids = {scan: set().union(*self.visibility.list_scan_objects(scan)) for scan in _list_scans(episodes)}
        for episode in episodes:
            if episode.target not in object_ids[episode.scan]:
                raise UserError(
                    f"episode {episode.id} has the target object {episode.target}, and "
                    f"{self.data.annotations('REVERIE')} has no box of it in {episode.scan}. Get the boxes that were "
                    "published with these annotations."
                )

    def validate_version(self, split: Sequence[Episode]) -> None:
        """Raise `UserError` if `split` is from REVERIE v2 and the boxes from v1, which also has all of v2's targets."""
        v1_fingerprint = V1_BOXES_OF_V2.get(compute_fingerprint(sorted(episode.id for episode in split)))
        if not (self.visibility and v1_fingerprint):
            return
        if (
            compute_fingerprint([self.visibility.list_scan_objects(scan) for scan in _list_scans(split)])
            == v1_fingerprint
        ):
            raise UserError(
                f"these episodes are REVERIE v2's, and the boxes in {self.data.annotations('REVERIE')} are v1's, which "
                "would give different scores. Keep the versions in separate directories: see docs/data.md."
            )

    def score_episodes(self, trajectories: Sequence[Trajectory]) -> dict[str, Float[np.ndarray, " episode"]]:
        """Return every metric for each of `trajectories`, in the unit that `METRICS` gives."""
        rows = [self._score_trajectory(trajectory) for trajectory in trajectories]
        return {
            name: np.array([row[name] for row in rows]) * (100 if METRICS[name].unit == "%" else 1) for name in rows[0]
        }

    def classify_outcome(self, trajectory: Trajectory) -> str:
        """Return the failure mode of `trajectory`, or SUCCESS if it counts towards SR and, on REVERIE, RGS."""
        is_success = self._list_successes(trajectory)
        if is_success[-1]:
            is_grounded = not self.visibility or trajectory.object_id == trajectory.episode.target
            return SUCCESS if is_grounded else "wrong object"
        if any(is_success[is_success.index(False) :]):
            return "passed the goal"
        return "began at the goal and left" if is_success[0] else "never reached the goal"

    def compute_metrics(self, trajectories: Sequence[Trajectory]) -> dict[str, Any]:
        """Return the episode count, the mean of every metric over `trajectories`, and the 95% `intervals`."""
        values = self.score_episodes(trajectories)
        means = {name: float(column.mean()) for name, column in values.items()}
        # The instructions of one ground-truth path are not independent, so whole paths are resampled.
        cluster_keys = [(trajectory.episode.scan, trajectory.episode.path) for trajectory in trajectories]
        return {"episodes": len(trajectories), **means, "intervals": _compute_intervals(values, cluster_keys)}

    def _list_successes(self, trajectory: Trajectory) -> list[bool]:
        """Return for every node of `trajectory` whether stopping there would be a success."""
        episode = trajectory.episode
        graph = self.data.graph(episode.scan)
        if self.visibility:
            viewpoints = [graph.viewpoints[node] for node in trajectory.path]
            return [episode.target in self.visibility.get_object_ids(graph.scan, viewpoint) for viewpoint in viewpoints]
        return (graph.distances_m[episode.path[-1], list(trajectory.path)] < SUCCESS_DISTANCE_M).tolist()

    def _score_trajectory(self, trajectory: Trajectory) -> dict[str, float]:
        graph = self.data.graph(trajectory.episode.scan)
        path = np.array(trajectory.path)
        ground_truth = np.array(trajectory.episode.path)
        distances_m = graph.distances_m[ground_truth[:, None], path]  # [ground-truth node, predicted node]
        length_m = _compute_path_length(graph, path)
        ground_truth_length_m = _compute_path_length(graph, ground_truth)
        shortest_length_m = distances_m[-1, 0]

        is_success = self._list_successes(trajectory)
        success = float(is_success[-1])
        efficiency = _divide_lengths(shortest_length_m, max(length_m, shortest_length_m))
        ndtw = math.exp(-_compute_dtw(distances_m.tolist()) / (SUCCESS_DISTANCE_M * len(ground_truth)))
        coverage = float(np.exp(-distances_m.min(1) / SUCCESS_DISTANCE_M).mean())
        expected_length_m = coverage * ground_truth_length_m
        length_score = _divide_lengths(expected_length_m, expected_length_m + abs(expected_length_m - length_m))
        metrics = {
            "tl": length_m,
            "ne": distances_m[-1, -1],
            "sr": success,
            "osr": float(any(is_success)),
            "spl": success * efficiency,
            "spl_reference": success * _divide_lengths(ground_truth_length_m, max(length_m, ground_truth_length_m)),
            "ndtw": ndtw,
            "sdtw": success * ndtw,
            "cls": coverage * length_score,
        }
        if self.visibility:
            metrics["rgs"] = float(trajectory.object_id == trajectory.episode.target)
            metrics["rgspl"] = metrics["rgs"] * efficiency
        return metrics


def _compute_intervals(
    values: dict[str, Float[np.ndarray, " episode"]], cluster_keys: Sequence[Hashable]
) -> dict[str, list[float]]:
    """Return the 95% cluster-bootstrap interval of the mean of every metric in `values`."""
    indices_by_key: dict[Hashable, int] = {}
    cluster_indices = np.array([indices_by_key.setdefault(key, len(indices_by_key)) for key in cluster_keys])
    cluster_count = len(indices_by_key)
    probabilities = np.full(cluster_count, 1 / cluster_count)
    rng = np.random.default_rng(0)
    multiplicities = rng.multinomial(cluster_count, probabilities, BOOTSTRAP_SAMPLE_COUNT)  # [sample cluster]
    episode_counts = multiplicities @ np.bincount(cluster_indices)
    intervals = {}
    for name, column in values.items():
        sample_means = multiplicities @ np.bincount(cluster_indices, column) / episode_counts
        intervals[name] = np.percentile(sample_means, [2.5, 97.5]).tolist()
    return intervals


def _list_scans(episodes: Sequence[Episode]) -> list[str]:
    return sorted({episode.scan for episode in episodes})


def _compute_path_length(graph: Graph, nodes: Int[np.ndarray, " node"]) -> float:
    return float(graph.distances_m[nodes[:-1], nodes[1:]].sum())


def _divide_lengths(numerator: float, denominator: float) -> float:
    """Return the ratio, with 0 / 0 defined as 1: a trajectory of length zero is optimal if it starts at the goal."""
    return numerator / denominator if denominator else 1.0


def _compute_dtw(costs: list[list[float]]) -> float:
    """Return the cost of the optimal dynamic time warping for the matrix of pairwise `costs`."""
    previous_totals = [0.0] + [math.inf] * len(costs[0])
    for row in costs:
        totals = [math.inf]
        for column, cost in enumerate(row):
            totals.append(cost + min(previous_totals[column], previous_totals[column + 1], totals[-1]))
        previous_totals = totals
    return previous_totals[-1]
