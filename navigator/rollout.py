"""The rollout loop of training and evaluation: observe, predict, select an action, and move."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from gsvln.navigator.agent import Navigator
from gsvln.navigator.batches import select_rows
from gsvln.navigator.data.episodes import Episode
from gsvln.navigator.environment.actions import STOP
from gsvln.navigator.environment.expert import Expert
from gsvln.navigator.environment.simulator import Simulator
from gsvln.navigator.environment.state import NavState
from gsvln.navigator.model.state import PolicyOutput


@dataclass(frozen=True)
class RolloutStep:
    """One step of the episodes that have not stopped."""

    nav: NavState
    action: Int[Tensor, " row"]
    policy_output: PolicyOutput | None  # None if only the expert acts
    expert_action: Int[Tensor, " row"] | None
    is_truncated: bool = False  # The step limit ends the episodes here, whatever their actions.


def run_rollout(
    navigator: Navigator,
    episodes: Sequence[Episode],
    state: Any,
    expert: Expert | None = None,
    beta: Float[Tensor, " episode"] | None = None,
) -> Iterator[RolloutStep]:
    """Run a batch of episodes until all have stopped or reached the task's step limit.

    The policy alone acts greedily, and the expert alone gives teacher forcing. With both and `beta`, this is DAgger.

    Args:
        navigator: The policy with its graphs and features.
        episodes: The batch.
        state: The policy's initial state for `episodes`, or None to run the expert alone.
        expert: The expert for `episodes`, if teacher actions are needed.
        beta: The probability of taking the teacher action instead of one sampled from the policy.

    Yields:
        Every step, before its move is made. An episode leaves the batch after its STOP.
    """
    simulator = Simulator(navigator.graph, episodes, navigator.policy.task.max_decisions)
    while True:
        nav = simulator.observe()
        output = None if state is None else navigator.predict_step(state, nav)
        expert_action = None
        if expert:
            expert_action, expert = expert.get_teacher_action(nav.topological_map, navigator.graph)
        action = _select_action(output, expert_action, None if beta is None else beta[nav.episodes])
        is_truncated = simulator.moves_left == 1  # The last move is reserved for the return to the best stop node.
        yield RolloutStep(nav, action, output, expert_action, is_truncated)

        active_rows = (action != STOP).nonzero()[:, 0]
        if is_truncated or not len(active_rows):
            return
        simulator.move((action - 1).clamp(min=0))
        if len(active_rows) < len(action):
            simulator.keep_rows(active_rows)
            expert = select_rows(expert, active_rows)


def _select_action(
    output: PolicyOutput | None, expert_action: Int[Tensor, " row"] | None, beta: Float[Tensor, " row"] | None
) -> Int[Tensor, " row"]:
    if output is None:
        assert expert_action is not None
        return expert_action
    if expert_action is None:
        return output.logits.argmax(1)
    if beta is None:
        return expert_action
    follows_expert = (torch.rand_like(beta) < beta) | (expert_action == STOP)
    sampled_action = output.logits.softmax(1).multinomial(1)[:, 0]
    return expert_action.where(follows_expert, sampled_action)
