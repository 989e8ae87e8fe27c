"""The expert that supplies teacher actions. It alone reads the ground-truth path, which never reaches the policy."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from jaxtyping import Bool, Int
from torch import Tensor

from gsvln.navigator.batches import find_first_true, gather_rows, get_array_module
from gsvln.navigator.data.episodes import NO_OBJECT, Episode
from gsvln.navigator.environment.actions import STOP
from gsvln.navigator.environment.graph import BatchedNavGraph
from gsvln.navigator.environment.topological_map import TopologicalMap

LOOKAHEAD = 3  # An agent that has left the ground-truth path may rejoin it up to this many nodes ahead.


@dataclass(frozen=True)
class Expert:
    """The immutable state of the expert for a batch of episodes."""

    ground_truth_path: Int[Tensor, "episode node"]  # padded with the goal
    goal_index: Int[Tensor, " episode"]  # the goal's index on that path
    reached_index: Int[Tensor, " episode"]  # the furthest index on that path that the agent has reached
    follows_path: Bool[Tensor, " episode"]
    target_object_id: Int[Tensor, " episode"]  # REVERIE's object id, or NO_OBJECT

    @staticmethod
    def from_episodes(
        episodes: Sequence[Episode], nav_graph: BatchedNavGraph, follows_path: Bool[Tensor, " episode"]
    ) -> "Expert":
        """Create the expert at the start of a batch.

        Args:
            episodes: Episodes with ground-truth paths.
            nav_graph: The navigation graphs of their scans.
            follows_path: Whether to follow each ground-truth path to its end, instead of a shortest path to its goal.
        """
        length = max(len(episode.path) for episode in episodes) + LOOKAHEAD
        paths = []
        metadata = []
        for episode in episodes:
            paths.append([*episode.path, *[episode.path[-1]] * (length - len(episode.path))])
            object_id = NO_OBJECT if episode.target is None else episode.target
            metadata.append((nav_graph.first_node[episode.scan], len(episode.path) - 1, object_id))
        node_offsets, goal_indices, object_ids = nav_graph.to_array(metadata).T
        ground_truth_path = nav_graph.to_array(paths) + node_offsets[:, None]
        reached_indices = get_array_module(goal_indices).zeros_like(goal_indices)
        return Expert(ground_truth_path, goal_indices, reached_indices, follows_path, object_ids)

    def get_teacher_action(
        self, topological_map: TopologicalMap, nav_graph: BatchedNavGraph
    ) -> tuple[Int[Tensor, " episode"], "Expert"]:
        """Return the teacher action for the agent in `topological_map`, and the expert's next state."""
        path_action, next_expert = self.get_path_action(topological_map)
        goal_action = self.get_goal_action(topological_map, nav_graph)
        action = get_array_module(goal_action).where(self.follows_path, path_action, goal_action)
        return action, next_expert

    def get_path_action(self, topological_map: TopologicalMap) -> tuple[Int[Tensor, " episode"], "Expert"]:
        """Return the action toward the next node of the ground-truth path, and the expert's next state."""
        node = topological_map.current_node
        xp = get_array_module(node)
        # The window includes the node already reached, so a later return of the path to it does not count as progress.
        window = self.reached_index[:, None] + xp.arange(LOOKAHEAD + 1, device=node.device)
        progress = find_first_true(gather_rows(self.ground_truth_path, window) == node[:, None])
        reached_index = self.reached_index + progress
        next_node = gather_rows(self.ground_truth_path, reached_index + 1)
        next_slot = find_first_true(topological_map.nodes == next_node[:, None])
        is_finished = (reached_index == self.goal_index) & (node == self.ground_truth_path[:, -1])
        return xp.where(is_finished, STOP, next_slot + 1), replace(self, reached_index=reached_index)

    def get_goal_action(self, topological_map: TopologicalMap, nav_graph: BatchedNavGraph) -> Int[Tensor, " episode"]:
        """Return DUET's teacher action: the unvisited node v that minimizes d(current, v) + d(v, goal)."""
        node = topological_map.current_node
        xp = get_array_module(node)
        goal = self.ground_truth_path[:, -1]
        is_observed = topological_map.is_observed
        slot_nodes = xp.where(is_observed, topological_map.nodes, node[:, None])  # Empty slots need a valid index.
        from_current_m = nav_graph.get_distances_m(node[:, None], slot_nodes)  # [episode slot]
        to_goal_m = nav_graph.get_distances_m(goal[:, None], slot_nodes)
        costs_m = xp.where(is_observed & ~topological_map.is_visited, from_current_m + to_goal_m, math.inf)
        best_slot = costs_m.argmin(1)
        should_stop = (node == goal) | xp.isinf(gather_rows(costs_m, best_slot))
        return xp.where(should_stop, STOP, best_slot + 1)
