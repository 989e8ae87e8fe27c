"""The simulator that training, evaluation and `gsvln.Environment` all step: observations, moves and the step limit."""

from collections.abc import Sequence

from jaxtyping import Int
from torch import Tensor

from gsvln.navigator.batches import get_array_module, select_rows
from gsvln.navigator.data.episodes import Episode
from gsvln.navigator.environment.graph import BatchedNavGraph
from gsvln.navigator.environment.state import NavState
from gsvln.navigator.environment.topological_map import TopologicalMap


class Simulator:
    """A batch of episodes that advance in lockstep. Alternate `observe` and `move` while there are `moves_left`.

    Args:
        graph: The navigation graphs of the episodes' scans. Only the candidates of visited nodes are read.
        episodes: The episodes, of which only the start poses are read.
        max_moves: The step limit. A move to any observed node counts as one, however many edges it takes.
    """

    def __init__(self, graph: BatchedNavGraph, episodes: Sequence[Episode], max_moves: int) -> None:
        self._graph = graph
        self._max_moves = max_moves
        self._step = 0
        self._episode_indices = graph.to_array(range(len(episodes)))
        start_nodes = graph.to_array([graph.first_node[episode.scan] + episode.path[0] for episode in episodes])
        headings = graph.to_array([float(episode.heading) for episode in episodes])
        self._topological_map = TopologicalMap.from_start_nodes(start_nodes, headings)

    @property
    def moves_left(self) -> int:
        """Return the number of moves until the step limit."""
        return self._max_moves - self._step

    def observe(self) -> NavState:
        """Add the candidates of the current nodes to the topological maps, and return the active episodes' state."""
        candidates = self._graph.get_candidates(self._topological_map.current_node)
        self._topological_map, candidate_slots = self._topological_map.add_observation(candidates, self._step)
        return NavState(
            episodes=self._episode_indices,
            steps=get_array_module(candidate_slots).full_like(self._episode_indices, self._step),
            topological_map=self._topological_map,
            candidates=candidates,
            candidate_slots=candidate_slots,
            step_range=range(self._step, self._step + 1),
        )

    def move(self, slots: Int[Tensor, " row"], predecessors: Int[Tensor, " row"] | None = None) -> None:
        """Move the agents, and count one step.

        Args:
            slots: The destinations, as observed slots of the topological maps.
            predecessors: The slots from which the agents arrive. The default follows the shortest known paths.
        """
        self._topological_map = self._topological_map.move_to_slot(slots, predecessors)
        self._step += 1

    def skip_move(self) -> None:
        """Count one step in which the agents keep their positions and headings."""
        self._step += 1

    def keep_rows(self, rows: Int[Tensor, " selected"]) -> None:
        """Remove all but `rows` from the batch, after the episodes in the other rows have stopped."""
        self._episode_indices = select_rows(self._episode_indices, rows)
        self._topological_map = select_rows(self._topological_map, rows)
