"""The navigation state from which the policy predicts actions."""

from dataclasses import dataclass

from jaxtyping import Int
from torch import Tensor

from gsvln.navigator.environment.graph import Candidates
from gsvln.navigator.environment.topological_map import TopologicalMap


@dataclass(frozen=True)
class NavState:
    """A batch with one row for each step of each episode, sorted by step."""

    episodes: Int[Tensor, " row"]
    steps: Int[Tensor, " row"]
    topological_map: TopologicalMap
    candidates: Candidates
    candidate_slots: Int[Tensor, "row candidate"]  # the slot of each candidate in the topological map
    step_range: range  # the range of `steps`, stored on the host to avoid a device synchronization

    @property
    def max_degree(self) -> int:
        """Return the maximum number of candidates of a node, to which all rows are padded."""
        return self.candidate_slots.shape[1]
