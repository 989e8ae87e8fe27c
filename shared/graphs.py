"""A scan's navigation graph and its shortest paths."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path

import numpy as np
from jaxtyping import Bool, Float, Int

from gsvln.shared.errors import UserError, format_truncated_list
from gsvln.shared.files import compute_fingerprint

ROTATION_TOLERANCE = 0.02  # accepts a matrix that was written with two decimals
COLUMN_ORDER_HINT = (
    "`unobstructed` is positional: when reordering entries, reorder each of those lists too, or list `neighbours` by id"
)


@dataclass(frozen=True)
class Graph:
    """The included viewpoints of one scan, and the undirected edges between them. Nodes index `viewpoints`."""

    scan: str
    viewpoints: tuple[str, ...]
    world_from_camera: Float[np.ndarray, "node 4 4"]
    adjacent: Bool[np.ndarray, "node node"]
    path: Path | None = None
    """The file that the graph was read from, for error messages."""
    unobstructed: Bool[np.ndarray, "node node"] | None = None
    """The file's positional edge lists, with their diagonal. None if it lists neighbours by name."""

    @property
    def positions_m(self) -> Float[np.ndarray, "node 3"]:
        """The world positions of the viewpoints."""
        return self.world_from_camera[:, :3, 3]

    @property
    def fingerprint(self) -> str:
        """A hash of the viewpoints, poses and edges, which depends on the node order."""
        edges = np.argwhere(self.adjacent).tolist()
        return compute_fingerprint([self.viewpoints, self.world_from_camera.tolist(), edges])

    @cached_property
    def index(self) -> dict[str, int]:
        """The node index of every viewpoint id."""
        return {viewpoint: node for node, viewpoint in enumerate(self.viewpoints)}

    def list_edges(self) -> tuple[Int[np.ndarray, " edge"], Int[np.ndarray, " edge"], Float[np.ndarray, " edge"]]:
        """Return the source nodes, target nodes and lengths in metres of the edges, in both directions."""
        sources, targets = self.adjacent.nonzero()
        lengths_m = np.linalg.norm(self.positions_m[sources] - self.positions_m[targets], axis=-1)
        return sources, targets, lengths_m

    def node(self, viewpoint: str) -> int:
        """Return the node index of `viewpoint`, or raise `UserError` if the graph does not contain it."""
        if viewpoint not in self.index:
            raise UserError(f"scan {self.scan} has no viewpoint {viewpoint} in its graph.")
        return self.index[viewpoint]

    def validate_rotations(self) -> None:
        """Raise `UserError` unless every pose has a rotation. Call this before orienting images with the poses.

        HM3D's graphs store positions only, with rotation matrices of zeros, and `read_graph` accepts them.
        """
        invalid_nodes = np.flatnonzero(~is_rotation(self.world_from_camera[:, :3, :3]))
        if len(invalid_nodes):
            node = invalid_nodes[0]
            raise UserError(
                f"{self.path or f'scan {self.scan}'}: the pose of viewpoint {self.viewpoints[node]} has no rotation "
                f"(expected a rotation matrix, got {self.world_from_camera[node, :3, :3].tolist()}). Building maps "
                "needs every camera's orientation. Write it into `pose`, or read precomputed features with "
                "`gsvln import`, which needs only positions."
            )

    def reorder_nodes(self, viewpoints: Sequence[str]) -> "Graph":
        """Return the same graph with its nodes in the order of `viewpoints`, a permutation of `self.viewpoints`."""
        nodes = [self.index[viewpoint] for viewpoint in viewpoints]
        adjacent = self.adjacent[np.ix_(nodes, nodes)]
        return Graph(self.scan, tuple(viewpoints), self.world_from_camera[nodes], adjacent, self.path)

    def validate_column_order(self, previous_viewpoints: Sequence[str]) -> None:
        """Raise `UserError` if the `unobstructed` columns appear to be still in a previous order of the entries.

        Stale columns usually give one-way edges, which `read_graph` rejects. In a regular graph, such as a reversed
        corridor, both column orders give valid graphs. The order in the file must then be the more plausible one.

        Args:
            previous_viewpoints: The previous order, a permutation of `self.viewpoints`.
        """
        if self.unobstructed is None:
            return
        previous_index = {viewpoint: node for node, viewpoint in enumerate(previous_viewpoints)}
        alternative = self.unobstructed[:, [previous_index[viewpoint] for viewpoint in self.viewpoints]]
        if np.array_equal(alternative, self.unobstructed) or not np.array_equal(alternative, alternative.T):
            return
        if _rank_edges(alternative, self.positions_m) <= _rank_edges(self.unobstructed, self.positions_m):
            raise UserError(
                f"{self.path}: its entries were reordered after the shard was built, and its `unobstructed` lists "
                f"fit the previous order, which began {format_truncated_list(previous_viewpoints)}. "
                f"{COLUMN_ORDER_HINT}."
            )

    def validate_path(self, nodes: Sequence[int]) -> None:
        """Raise `UserError` unless an edge joins every consecutive pair of `nodes`."""
        for source, target in pairwise(nodes):
            if not self.adjacent[source, target]:
                raise UserError(
                    f"scan {self.scan} has no edge from {self.viewpoints[source]} to {self.viewpoints[target]}."
                )

    @property
    def distances_m(self) -> Float[np.ndarray, "node node"]:
        """The geodesic distances, which are infinite between different connected components."""
        distances_m, _ = self._shortest_paths
        return distances_m

    def find_shortest_path(self, start: int, goal: int) -> list[int]:
        """Return the nodes of a shortest path from `start` to `goal`, inclusive. They must be connected."""
        _, predecessors = self._shortest_paths
        path = [goal]
        while path[-1] != start:
            path.append(int(predecessors[start, path[-1]]))
        return path[::-1]

    @cached_property
    def _shortest_paths(self) -> tuple[Float[np.ndarray, "node node"], Int[np.ndarray, "node node"]]:
        """The all-pairs distance and predecessor matrices."""
        from scipy.sparse import (
            csgraph,
            csr_array,
        )  # SciPy is slow to import, and planning a maps job does not need it.

        sources, targets, lengths_m = self.list_edges()
        edges = csr_array((lengths_m, (sources, targets)), shape=self.adjacent.shape)
        return csgraph.dijkstra(edges, return_predecessors=True)


def compute_max_degree(graphs: Iterable[Graph]) -> int:
    """Return the largest number of neighbours of any node in `graphs`, and at least 1."""
    return max(1, *(int(graph.adjacent.sum(1).max()) for graph in graphs))


def is_rotation(matrices: Float[np.ndarray, "*batch 3 3"]) -> Bool[np.ndarray, "*batch"]:
    """Return which `matrices` are orthonormal, within `ROTATION_TOLERANCE`, and have a positive determinant."""
    is_orthonormal = (np.abs(matrices @ matrices.mT - np.eye(3)) < ROTATION_TOLERANCE).all((-2, -1))
    return is_orthonormal & (np.linalg.det(matrices) > 0)


def _rank_edges(
    unobstructed: Bool[np.ndarray, "node node"], positions_m: Float[np.ndarray, "node 3"]
) -> tuple[bool, float]:
    """Return a sort key that is lower for more plausible edges: a uniform diagonal, then a short mean length."""
    sources, targets = np.triu(unobstructed, 1).nonzero()
    lengths_m = np.linalg.norm(positions_m[sources] - positions_m[targets], axis=-1)
    has_mixed_diagonal = len(set(unobstructed.diagonal())) > 1
    return has_mixed_diagonal, float(lengths_m.mean()) if len(lengths_m) else np.inf
