"""DUET's topological map: the nodes that each episode has observed, and the shortest known paths between them."""

import math
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float, Int
from torch import Tensor

from gsvln.navigator.batches import find_first_true, gather_rows, get_array_module, resize_rows, scatter_rows
from gsvln.navigator.environment.actions import compute_action_id
from gsvln.navigator.environment.graph import Candidates
from gsvln.shared.geometry import VIEW_STEP

UNKNOWN = -1
NUMPY_SLOT_BLOCK = 24  # NumPy maps grow by this many slots at a time, since resizing costs a fifth of a step.


@dataclass(frozen=True)
class TopologicalMap:
    """An immutable batch of topological maps.

    Nodes fill slots in the order of their first observation. At least one slot stays empty, and absorbs the writes
    of padding candidates. The fields are tensors or, for a single episode, NumPy arrays.
    """

    nodes: Int[Tensor, "episode slot"]  # UNKNOWN in an empty slot
    positions_m: Float[Tensor, "episode slot 3"]  # relative to the start
    visit_steps: Int[Tensor, "episode slot"]  # the step of the latest visit, or UNKNOWN
    last_action_ids: Int[Tensor, "episode slot"]  # the id of the latest local action toward the node
    distances_m: Float[Tensor, "episode slot slot"]  # along the shortest path whose inner nodes are all visited
    predecessors: Int[Tensor, "episode slot slot"]  # the slot before the last on that path
    current_slot: Int[Tensor, " episode"]  # the agent's slot
    heading: Float[Tensor, " episode"]  # in radians, a multiple of 30° as in MatterSim

    @staticmethod
    def from_start_nodes(nodes: Int[Tensor, " episode"], heading: Float[Tensor, " episode"]) -> "TopologicalMap":
        """Create maps that contain only the start `nodes`, with the agent facing the discretized `heading`."""
        xp = get_array_module(nodes)
        zeros = xp.zeros_like(nodes)
        origins_m = xp.zeros((len(nodes), 1, 3), dtype=heading.dtype, device=heading.device)
        single_slot_map = TopologicalMap(
            nodes=nodes[:, None],
            positions_m=origins_m,
            visit_steps=zeros[:, None] + UNKNOWN,
            last_action_ids=zeros[:, None],
            distances_m=origins_m[..., :1],
            predecessors=zeros[:, None, None],
            current_slot=zeros,
            heading=discretize_heading(heading),
        )
        return single_slot_map.resize_slots(2)

    @property
    def is_observed(self) -> Bool[Tensor, "episode slot"]:
        """Return the mask of slots that hold a node: a visited one, or a neighbour of one."""
        return self.nodes != UNKNOWN

    @property
    def is_visited(self) -> Bool[Tensor, "episode slot"]:
        """Return the mask of slots whose node the agent has visited."""
        return self.visit_steps != UNKNOWN

    @property
    def current_node(self) -> Int[Tensor, " episode"]:
        """Return the node at which the agent stands."""
        return gather_rows(self.nodes, self.current_slot)

    def add_observation(
        self, candidates: Candidates, step: int
    ) -> tuple["TopologicalMap", Int[Tensor, "episode candidate"]]:
        """Mark the current node as visited at `step`, and add its `candidates`.

        Returns:
            The updated map, and the slot of each candidate.
        """
        xp = get_array_module(self.nodes)
        matches = candidates.nodes[:, :, None] == self.nodes[:, None]  # [episode candidate slot]
        matching_slots = find_first_true(matches)  # [episode candidate]
        is_known = candidates.valid & (gather_rows(self.nodes, matching_slots) == candidates.nodes)
        is_new = candidates.valid ^ is_known
        first_empty_slot = self.nodes.argmin(1)[:, None]
        node_counts = first_empty_slot + is_new.cumsum(1)  # [episode candidate], after adding that candidate
        padding_slot = int(node_counts.max())
        new_slots = xp.where(is_new, node_counts - 1, padding_slot)
        slots = xp.where(is_known, matching_slots, new_slots)
        resized = self.resize_slots(padding_slot + 1)

        positions_m = gather_rows(self.positions_m, self.current_slot[:, None]) + candidates.offsets_m
        max_degree = slots.shape[1]
        first_action_id = compute_action_id(step, 1, max_degree)
        action_ids = xp.arange(first_action_id, first_action_id + max_degree, device=slots.device)
        distances_m, predecessors = resized._update_shortest_paths(candidates, slots)
        updated = TopologicalMap(
            nodes=scatter_rows(resized.nodes, slots, candidates.nodes),
            positions_m=scatter_rows(resized.positions_m, new_slots, positions_m),
            visit_steps=scatter_rows(resized.visit_steps, self.current_slot[:, None], step),
            last_action_ids=scatter_rows(resized.last_action_ids, slots, action_ids),
            distances_m=distances_m,
            predecessors=predecessors,
            current_slot=self.current_slot,
            heading=self.heading,
        )
        return updated, slots

    def move_to_slot(
        self, slot: Int[Tensor, " episode"], predecessor: Int[Tensor, " episode"] | None = None
    ) -> "TopologicalMap":
        """Move the agent, and turn it along the last edge of its path.

        Args:
            slot: The destination.
            predecessor: The slot from which the agent arrives. The default is that on the shortest known path.
        """
        xp = get_array_module(slot)
        if predecessor is None:
            predecessor = gather_rows(gather_rows(self.predecessors, self.current_slot), slot)
        offset_m = gather_rows(self.positions_m, slot) - gather_rows(self.positions_m, predecessor)  # [episode 3]
        heading = discretize_heading(xp.atan2(offset_m[:, 0], offset_m[:, 1]))
        return TopologicalMap(**vars(self) | {"current_slot": slot, "heading": heading})  # faster than `replace`

    def resize_slots(self, slot_count: int) -> "TopologicalMap":
        """Pad the maps to `slot_count` slots, or truncate them after the episodes with the most nodes have ended."""
        if isinstance(self.nodes, np.ndarray):
            slot_count += -slot_count % NUMPY_SLOT_BLOCK
        if slot_count == self.nodes.shape[1]:
            return self
        distances_m = resize_rows(self.distances_m, (slot_count, slot_count), math.inf)
        distances_m.reshape(len(distances_m), -1)[:, :: slot_count + 1] = 0  # the diagonal
        return TopologicalMap(
            nodes=resize_rows(self.nodes, (slot_count,), UNKNOWN),
            positions_m=resize_rows(self.positions_m, (slot_count, 3)),
            visit_steps=resize_rows(self.visit_steps, (slot_count,), UNKNOWN),
            last_action_ids=resize_rows(self.last_action_ids, (slot_count,)),
            distances_m=distances_m,
            predecessors=resize_rows(self.predecessors, (slot_count, slot_count)),
            current_slot=self.current_slot,
            heading=self.heading,
        )

    def _update_shortest_paths(
        self, candidates: Candidates, slots: Int[Tensor, "episode candidate"]
    ) -> tuple[Float[Tensor, "episode slot slot"], Int[Tensor, "episode slot slot"]]:
        """Return the distances and predecessors after adding the edges to `candidates`, which are in `slots`.

        This is one Floyd-Warshall relaxation: an edge is a straight line, so it is the shortest path between its ends,
        and every new path passes through the current node.
        """
        xp = get_array_module(slots)
        current_slot = self.current_slot[:, None]
        from_current_m = gather_rows(self.distances_m, self.current_slot)  # [episode slot]
        from_current_m = scatter_rows(from_current_m, slots, candidates.lengths_m)
        via_current_m = from_current_m[:, :, None] + from_current_m[:, None]  # [episode source target]

        outbound_predecessors = scatter_rows(gather_rows(self.predecessors, self.current_slot), slots, current_slot)
        inbound_predecessors = scatter_rows(gather_rows(self.predecessors.mT, self.current_slot), slots, slots)
        is_current = xp.arange(self.nodes.shape[1], device=slots.device) == current_slot
        predecessors = xp.where(is_current[:, None], inbound_predecessors[..., None], outbound_predecessors[:, None])

        is_shorter = via_current_m < self.distances_m
        distances_m = xp.where(is_shorter, via_current_m, self.distances_m)
        return distances_m, xp.where(is_shorter, predecessors, self.predecessors)


def discretize_heading(heading: Float[Tensor, " episode"]) -> Float[Tensor, " episode"]:
    """Round `heading`, in radians, to the nearest multiple of 30°."""
    return (heading / VIEW_STEP).round() * VIEW_STEP


def find_slot_path(start: int, goal: int, predecessors: Int[np.ndarray, " slot"]) -> list[int]:
    """Return the shortest known path from `start`, which it excludes, to `goal`.

    Args:
        start: A slot.
        goal: An observed slot.
        predecessors: The row `start` of one episode's `TopologicalMap.predecessors`.
    """
    path = [goal]
    while path[-1] != start:
        path.append(int(predecessors[path[-1]]))
    return path[-2::-1]
