"""The data that all browser tabs share: the maps, cached and locked, and the trajectories of a run."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from jaxtyping import Float, Int

from gsvln.jobs.api import Maps
from gsvln.navigator.evaluation.evaluator import Evaluator
from gsvln.navigator.evaluation.predictions import Trajectory
from gsvln.navigator.model.text import InstructionTokenizer
from gsvln.preprocess.query.object_merging import load_merged_objects
from gsvln.preprocess.query.search import UNMEASURED_RANGE_M, Match
from gsvln.preprocess.visualization.rendering import read_antialiased_gaussians
from gsvln.preprocess.visualization.scene import (
    compute_origin_m,
    downsample_gaussians,
    merge_viewpoints,
    read_world_gaussians,
)
from gsvln.shared.data import DataDirectory
from gsvln.shared.geometry import normalize_vectors
from gsvln.shared.records import Gaussians
from gsvln.shared.store import Shard

MAX_GAUSSIAN_COUNT = 1_000_000  # 32 MB, which a laptop's browser sorts and draws smoothly
MAX_MATCH_COUNT = 5
CACHED_SCAN_COUNT = 2

Vector = Float[np.ndarray, "3"]
Points = Float[np.ndarray, "point 3"]


@dataclass(frozen=True)
class DisplayedTrajectory:
    """A predicted trajectory with the text that the viewer shows for it."""

    trajectory: Trajectory
    instruction: str
    outcome: str


def load_displayed_trajectories(evaluator: Evaluator) -> list[DisplayedTrajectory]:
    """Return the trajectories of `evaluator`, running inference unless they are cached."""
    tokenizer = InstructionTokenizer(evaluator.run.text_directory)
    return [
        DisplayedTrajectory(
            trajectory, tokenizer.decode_instruction(trajectory.episode), evaluator.classify_outcome(trajectory)
        )
        for trajectory in evaluator.get_trajectories()
    ]


@dataclass(frozen=True)
class ScanLayout:
    """A scan's graph. Its positions are relative to `origin_m`, like those of the displayed Gaussians."""

    scan: str
    viewpoints: list[str]
    origin_m: Vector
    positions_m: Points
    edges_m: Float[np.ndarray, "edge 2 3"]


@dataclass(frozen=True)
class QueryResult:
    """The result of a text query in one scan."""

    text: str
    matches: list[Match]  # only the good matches, best first
    confidences: Float[np.ndarray, " instance"]


class ViewerData:
    """Thread-safe access to everything that the viewer displays.

    Args:
        maps: The shards.
        data: The data directory. A scan that has no graph in it is displayed without edges.
        trajectories: The trajectories of a run, if any.
    """

    def __init__(self, maps: Maps, data: DataDirectory, trajectories: Sequence[DisplayedTrajectory]) -> None:
        self.maps = maps
        self.trajectories = trajectories
        self._data = data
        self._load_merged_scan = lru_cache(CACHED_SCAN_COUNT)(self._merge_scan)
        self._lock = threading.Lock()

    def load_layout(self, scan: str) -> ScanLayout:
        """Load the viewpoints and edges of `scan`."""
        viewpoint_positions_m = self.maps.viewpoints(scan)
        positions_m = np.array(list(viewpoint_positions_m.values()))
        origin_m = compute_origin_m(positions_m)
        edges_m = np.zeros((0, 2, 3))
        if self._data.get_graph_path(scan).exists():
            graph = self._data.graph(scan)
            edges_m = graph.positions_m[np.argwhere(np.triu(graph.adjacent))]
        return ScanLayout(scan, list(viewpoint_positions_m), origin_m, positions_m - origin_m, edges_m - origin_m)

    def load_gaussians(self, scan: str, viewpoint: str | None) -> Gaussians | None:
        """Load the Gaussians of `viewpoint`, or else of the merged `scan`. Return None for a token-only shard."""
        with self.maps.shard(scan) as shard:
            if Gaussians.tier not in shard.tiers:
                return None
            if viewpoint:
                return read_world_gaussians(shard, viewpoint, read_antialiased_gaussians)
        with self._lock:
            return self._load_merged_scan(scan)

    def load_object_ids(self, scan: str) -> Int[np.ndarray, " instance"]:
        """Return the id of the merged object of every instance of `scan`."""
        with self._lock, self.maps.shard(scan) as shard:
            return load_merged_objects(shard, self.maps.get_text_scorer(scan)).object_ids

    def run_query(self, text: str, scan: str) -> QueryResult:
        """Score the instances of `scan` against `text`."""
        with self._lock:
            matches = self.maps.query(text, scan, top=MAX_MATCH_COUNT)
            return QueryResult(text, [match for match in matches if match.good], self.maps.confidences(text, scan))

    def locate_object(self, layout: ScanLayout, object_id: int, nodes: Sequence[int]) -> Vector | None:
        """Estimate the position of a REVERIE object: its box gives the direction, and the map gives the range.

        Args:
            layout: The layout of the object's scan.
            object_id: REVERIE's id of the object.
            nodes: A path. The last of its nodes from which the object is visible is used.

        Returns:
            The position relative to `layout.origin_m`, or None if the object is visible from none of `nodes`.
        """
        with self.maps.shard(layout.scan) as shard:
            for node in reversed(nodes):
                viewpoint = layout.viewpoints[node]
                objects = shard.objects(viewpoint)
                directions = objects.directions[objects.ids == object_id]
                if len(directions):
                    return layout.positions_m[node] + directions[0] * _measure_range_m(shard, viewpoint, directions[0])
        return None

    def _merge_scan(self, scan: str) -> Gaussians:
        with self.maps.shard(scan) as shard:
            return downsample_gaussians(merge_viewpoints(shard, read_antialiased_gaussians), MAX_GAUSSIAN_COUNT)


def _measure_range_m(shard: Shard, viewpoint: str, direction: Vector) -> float:
    """Return the distance from `viewpoint` to the Gaussian that is closest in angle to `direction`."""
    means_m = shard.gaussians(viewpoint).means_m if Gaussians.tier in shard.tiers else np.zeros((0, 3))
    if len(means_m) == 0:
        return UNMEASURED_RANGE_M
    return float(np.linalg.norm(means_m[(normalize_vectors(means_m) @ direction).argmax()]))
