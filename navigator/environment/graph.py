"""Navigation graphs as lookup tables, which give MatterSim's candidates for a whole batch at once."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from numpy.typing import ArrayLike
from torch import Tensor

from gsvln.navigator.batches import get_array_module
from gsvln.shared import geometry
from gsvln.shared.graphs import Graph, compute_max_degree

NO_NEIGHBOUR = -1


@dataclass(frozen=True)
class Candidates:
    """The neighbours of the current node of a batch of episodes, padded to the maximum degree."""

    valid: Bool[Tensor, "episode candidate"]
    nodes: Int[Tensor, "episode candidate"]  # NO_NEIGHBOUR in the padding
    views: Int[Tensor, "episode candidate"]  # the nearest of the 36 views
    offsets_m: Float[Tensor, "episode candidate 3"]  # from the current node, in world axes

    @cached_property
    def lengths_m(self) -> Float[Tensor, "episode candidate"]:
        """Return the lengths of the edges, which are infinite in the padding."""
        xp = get_array_module(self.nodes)
        return xp.where(self.valid, xp.linalg.norm(self.offsets_m, axis=-1), np.inf)


class BatchedNavGraph:
    """The navigation graphs of several scans, with nodes numbered consecutively across the scans.

    Attributes:
        first_node: The offset of a scan's node indices.
        degree: The maximum number of candidates of a node.
    """

    def __init__(self, graphs: Sequence[Graph], device: torch.device) -> None:
        self.graphs = list(graphs)
        self.device = device
        node_counts = [len(graph.viewpoints) for graph in graphs]
        first_nodes = np.cumsum([0, *node_counts[:-1]]).tolist()
        self.first_node = {graph.scan: first_node for graph, first_node in zip(graphs, first_nodes, strict=True)}
        self.node_count = sum(node_counts)
        self.degree = compute_max_degree(graphs)

        neighbours = np.full((self.node_count, self.degree), NO_NEIGHBOUR)
        distances_m = np.full((self.node_count, max(node_counts)), np.inf, dtype=np.float32)
        for graph, first_node, node_count in zip(graphs, first_nodes, node_counts, strict=True):
            sources, targets = graph.adjacent.nonzero()
            candidate_indices = graph.adjacent.cumsum(1)[sources, targets] - 1
            neighbours[first_node + sources, candidate_indices] = first_node + targets
            distances_m[first_node : first_node + node_count, :node_count] = graph.distances_m
        positions_m = np.concatenate([graph.positions_m for graph in graphs])
        is_valid = neighbours != NO_NEIGHBOUR
        offsets_m = (positions_m[neighbours] - positions_m[:, None]) * is_valid[..., None]  # [node candidate 3]
        views = geometry.find_nearest_view(geometry.compute_heading(offsets_m), geometry.compute_elevation(offsets_m))

        self._neighbours = self.to_array(neighbours)
        self._views = self.to_array(views)
        self._offsets_m = self.to_array(offsets_m)
        self._distances_m = self.to_array(distances_m)
        self._indices_in_scan = self.to_array(np.concatenate([np.arange(count) for count in node_counts]))

    def to_array(self, values: ArrayLike) -> Tensor:
        """Convert `values` to the type of this graph's tables: a tensor on its device, with floats as float32."""
        array = np.asarray(values)
        return torch.as_tensor(array, dtype=torch.float32 if array.dtype.kind == "f" else None, device=self.device)

    def get_candidates(self, nodes: Int[Tensor, " episode"]) -> Candidates:
        """Return the neighbours of `nodes`, in the order of their indices."""
        neighbours = self._neighbours[nodes]
        return Candidates(neighbours != NO_NEIGHBOUR, neighbours, self._views[nodes], self._offsets_m[nodes])

    def get_distances_m(
        self, sources: Int[Tensor, "*batch"], targets: Int[Tensor, "*batch"]
    ) -> Float[Tensor, "*batch"]:
        """Return the geodesic distances from `sources` to `targets` in the same scan. Only the expert may read them."""
        return self._distances_m[sources, self._indices_in_scan[targets]]


class Edge(NamedTuple):
    """One candidate as Python scalars, with its direction in radians."""

    node: int
    view: int
    offset_m: tuple[float, float, float]
    heading: float
    elevation: float
    length_m: float


class NumpyNavGraph(BatchedNavGraph):
    """One scan's graph as NumPy arrays in float64, on which the simulator and the expert run a single episode."""

    def __init__(self, graph: Graph) -> None:
        super().__init__([graph], torch.device("cpu"))
        self._candidates: dict[int, Candidates] = {}
        self._edges: dict[int, list[Edge]] = {}

    def to_array(self, values: ArrayLike) -> Any:
        """Convert `values` to a NumPy array."""
        return np.asarray(values)

    def get_candidates(self, nodes: Int[Tensor, " episode"]) -> Candidates:
        """Return the neighbours of the single node in `nodes`."""
        node = int(nodes[0])
        if node not in self._candidates:
            self._candidates[node] = super().get_candidates(nodes)
        return self._candidates[node]

    def list_edges(self, node: int) -> list[Edge]:
        """Return the candidates of `node`, without padding."""
        if node not in self._edges:
            candidates: Any = self.get_candidates(self.to_array([node]))
            offsets_m = candidates.offsets_m[candidates.valid]
            self._edges[node] = list(
                map(
                    Edge,
                    candidates.nodes[candidates.valid].tolist(),
                    candidates.views[candidates.valid].tolist(),
                    map(tuple, offsets_m.tolist()),
                    geometry.compute_heading(offsets_m).tolist(),
                    geometry.compute_elevation(offsets_m).tolist(),
                    candidates.lengths_m[candidates.valid].tolist(),
                )
            )
        return self._edges[node]
