"""Indices of actions, in DUET's two action spaces.

A local action is STOP (0) or the candidate c of the current node (1 + c). Its id is unique over an episode's steps.
A global action, which the policy outputs, is STOP (0) or a move to slot s of the topological map (1 + s).
"""

from typing import Any

from jaxtyping import Int
from torch import Tensor

STOP = 0


def compute_action_id(
    step: Int[Tensor, "*batch"] | int, local_action: Int[Tensor, "*batch"] | int, max_degree: int
) -> Any:
    """Return the id of `local_action` at `step`, in graphs whose nodes have at most `max_degree` candidates."""
    return step * (1 + max_degree) + local_action


def get_action_step(action_ids: Int[Tensor, "*batch"], max_degree: int) -> Int[Tensor, "*batch"]:
    """Return the step from which `compute_action_id` computed `action_ids` with the same `max_degree`."""
    return action_ids // (1 + max_degree)
