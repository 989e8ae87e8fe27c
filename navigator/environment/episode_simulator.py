"""The simulator for one episode, in terms of viewpoint ids. `gsvln.Environment` steps it."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from gsvln.navigator.data.episodes import Episode
from gsvln.navigator.environment.actions import STOP
from gsvln.navigator.environment.expert import Expert
from gsvln.navigator.environment.graph import NumpyNavGraph
from gsvln.navigator.environment.observation import Candidate, Observation, ViewpointReader
from gsvln.navigator.environment.simulator import Simulator
from gsvln.navigator.environment.tasks import Task
from gsvln.navigator.environment.topological_map import TopologicalMap, find_slot_path
from gsvln.shared import geometry
from gsvln.shared.errors import UserError


class EpisodeSimulator:
    """One episode in a `Simulator`, with validated moves and a record of the trajectory.

    Attributes:
        path: Every node that the agent has passed, from the start.
    """

    def __init__(self, episode: Episode, nav_graph: NumpyNavGraph, task: Task) -> None:
        self.episode = episode
        self.path = [episode.path[0]]
        self._task = task
        self._nav_graph = nav_graph
        self._graph = nav_graph.graphs[0]
        self._simulator = Simulator(nav_graph, [episode], task.max_decisions)
        self._expert: Expert | None = None
        self._teacher_action = nav_graph.to_array([STOP])
        self._pending_maps: list[TopologicalMap] = []  # The expert reads them only when it is asked for an action.
        self._observe()

    @property
    def moves_left(self) -> int:
        """Return the number of moves until the step limit."""
        return self._simulator.moves_left

    def move_to(self, viewpoint: str) -> None:
        """Move to an observed `viewpoint` along the shortest known path."""
        node = self._graph.index.get(viewpoint)
        if node not in self._slot_nodes:
            raise UserError(
                f"the agent has not seen the viewpoint {viewpoint!r} in scan {self._graph.scan}. Give the viewpoint "
                "of a candidate of this step or an earlier step."
            )
        predecessors: Any = self._map.predecessors[0, self._current_slot]
        self._follow_slots(find_slot_path(self._current_slot, self._slot_nodes.index(node), predecessors))

    def follow_route(self, viewpoints: Sequence[str]) -> None:
        """Move through `viewpoints` as one move. All but the last must have been visited."""
        nodes = [self._graph.node(viewpoint) for viewpoint in viewpoints]
        for source, target in pairwise([self.path[-1], *nodes]):
            is_visited = source in self._slot_nodes and self._is_visited[self._slot_nodes.index(source)]
            if not (is_visited and self._graph.adjacent[source, target]):
                raise UserError(
                    f"the agent has seen no edge from {self._graph.viewpoints[source]} to "
                    f"{self._graph.viewpoints[target]}. A route begins with a candidate, and passes only through "
                    "visited viewpoints."
                )
        self._follow_slots([self._slot_nodes.index(node) for node in nodes])

    def get_teacher_action(self) -> str | None:
        """Return the viewpoint to which the expert would move, or None if it would stop."""
        if self._expert is None:
            follows_path = self._nav_graph.to_array([self._task.follows_path])
            self._expert = Expert.from_episodes([self.episode], self._nav_graph, follows_path)
        if self._task.follows_path:
            for topological_map in self._pending_maps:
                self._teacher_action, self._expert = self._expert.get_path_action(topological_map)
        else:
            self._teacher_action = self._expert.get_goal_action(self._map, self._nav_graph)
        self._pending_maps.clear()
        action = int(self._teacher_action[0])
        return None if action == STOP else self._graph.viewpoints[self._slot_nodes[action - 1]]

    def build_observation(self, reader: ViewpointReader, done: bool) -> Observation:
        """Build the current observation, whose lazy fields come from `reader`. `done` says if the agent has stopped."""
        heading_index = round(float(self._map.heading[0]) / geometry.VIEW_STEP) % geometry.HEADING_COUNT
        heading = heading_index * geometry.VIEW_STEP  # The map's heading is signed, and MatterSim's is in [0, 2π).
        instruction = self.episode.instruction
        return Observation(
            instruction=instruction if isinstance(instruction, str) else instruction.tolist(),
            scan=self.episode.scan,
            viewpoint=self._graph.viewpoints[self.path[-1]],
            heading=heading,
            position_m=tuple(self._map.positions_m[0, self._current_slot].tolist()),
            candidates=self._list_candidates(heading),
            moves_left=self.moves_left,
            done=done,
            _reader=reader,
        )

    def _list_candidates(self, heading: float) -> list[Candidate]:
        edges = self._nav_graph.list_edges(self.path[-1])
        slots = self._state.candidate_slots[0].tolist()  # The padding follows the edges.
        candidates = []
        for edge, slot in zip(edges, slots, strict=False):
            viewpoint = self._graph.viewpoints[edge.node]
            turn = math.remainder(edge.heading - heading, math.tau)
            visited = self._is_visited[slot]
            candidates.append(
                Candidate(viewpoint, turn, edge.elevation, edge.length_m, edge.view, edge.offset_m, visited)
            )
        return candidates

    def _follow_slots(self, slots: list[int]) -> None:
        if slots:
            predecessor = [self._current_slot, *slots][-2]
            self._simulator.move(self._nav_graph.to_array(slots[-1:]), self._nav_graph.to_array([predecessor]))
            self.path += [self._slot_nodes[slot] for slot in slots]
        else:
            self._simulator.skip_move()
        self._observe()

    def _observe(self) -> None:
        self._state = self._simulator.observe()
        self._map = self._state.topological_map
        self._current_slot = int(self._map.current_slot[0])
        self._slot_nodes: list[int] = self._map.nodes[0].tolist()
        self._is_visited: list[bool] = self._map.is_visited[0].tolist()
        self._pending_maps.append(self._map)
