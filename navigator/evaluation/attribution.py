"""Attribution of every action to score terms, words and instances, beside the teacher's action. Only reports use it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from gsvln.navigator.agent import Navigator
from gsvln.navigator.batches import gather_rows, select_rows
from gsvln.navigator.config import ModelConfig
from gsvln.navigator.data.episodes import Episode, has_ground_truth
from gsvln.navigator.environment.actions import STOP
from gsvln.navigator.environment.expert import Expert
from gsvln.navigator.environment.state import NavState
from gsvln.navigator.environment.topological_map import UNKNOWN
from gsvln.navigator.model.factory import resolve_policy_class
from gsvln.navigator.model.policy import Policy
from gsvln.navigator.model.state import AttentionWeights, PolicyOutput
from gsvln.navigator.rollout import RolloutStep

TOP_INSTANCE_COUNT = 4


@dataclass(frozen=True)
class StepAttribution:
    """The attribution of one step of one episode. Action 0 is STOP, and action 1 + s moves to slot s of the map.

    For a policy that does not decompose its logits, they are the only row of `level_scores`, and `memory_scores` is
    zero. Without attention weights, all of `words` is on [CLS], and `instance_weights` is zero.
    """

    action: int
    expert_action: int  # UNKNOWN if the split has no ground truth
    heading: float
    candidates: Int[np.ndarray, " candidate"]  # slots, padded with UNKNOWN
    logits: Float[np.ndarray, " action"]  # −inf for actions that are not allowed
    global_scores: Float[np.ndarray, " action"]  # the global branch's term of the logits
    level_scores: Float[np.ndarray, "term 1+candidate"]  # the local branch's terms, named by `list_score_names`
    words: Float[np.ndarray, " word"]  # the attention over the instruction's tokens
    instances: Int[np.ndarray, " rank"]  # the indices of the viewpoint's instances with the highest attention
    instance_weights: Float[np.ndarray, " rank"]
    matched_words: Int[np.ndarray, " rank"]  # the position of the token that best matches the instance, or UNKNOWN


def list_score_names(config: ModelConfig) -> list[str]:
    """List the names of the rows of `StepAttribution.level_scores` for the policy of `config`, which this imports."""
    return ["2D", *config.scored_levels] if issubclass(resolve_policy_class(config), Policy) else ["logit"]


class Attributor:
    """Attributes the consecutive steps of one rollout of `episodes` by `navigator`."""

    def __init__(self, navigator: Navigator, episodes: Sequence[Episode]) -> None:
        self._graph = navigator.graph
        self._active_indices = torch.arange(len(episodes), device=self._graph.device)
        follows_path = torch.full_like(self._active_indices, navigator.policy.task.follows_path, dtype=torch.bool)
        self._expert = Expert.from_episodes(episodes, self._graph, follows_path) if has_ground_truth(episodes) else None

    def attribute_step(self, step: RolloutStep) -> Iterator[StepAttribution]:
        """Return the attribution of every row of `step`."""
        nav = step.nav
        output = step.policy_output
        assert output is not None, "A rollout of the expert alone has nothing to attribute."
        candidate_slots = nav.candidate_slots.where(nav.candidates.valid, UNKNOWN)
        global_scores, local_scores = _decompose_logits(output, candidate_slots)
        attention = _compute_attention_weights(output, nav)

        # A jump to a node that is not adjacent is no local action, so it gets STOP's attention.
        is_local, candidate_indices = ((candidate_slots == step.action[:, None] - 1) & nav.candidates.valid).max(1)
        instance_weights = gather_rows(attention.instances, (1 + candidate_indices) * is_local)  # [row instance]
        top_weights, top_instances = instance_weights.topk(min(TOP_INSTANCE_COUNT, instance_weights.shape[1]))
        columns = (
            step.action,
            self._advance_expert(nav),
            nav.topological_map.heading,
            candidate_slots,
            output.logits,
            global_scores,
            local_scores,
            attention.words,
            top_instances,
            top_weights,
            gather_rows(attention.matched_words, top_instances),
        )
        return map(StepAttribution, *(column.numpy(force=True) for column in columns))

    def _advance_expert(self, nav: NavState) -> Int[Tensor, " row"]:
        """Advance the expert to `nav`, and return its actions, or UNKNOWN without ground truth."""
        if self._expert is None:
            return torch.full_like(nav.episodes, UNKNOWN)
        active_rows = torch.isin(self._active_indices, nav.episodes).nonzero()[:, 0]
        self._active_indices = nav.episodes
        expert = select_rows(self._expert, active_rows)
        teacher_actions, self._expert = expert.get_teacher_action(nav.topological_map, self._graph)
        return teacher_actions


def _decompose_logits(
    output: PolicyOutput, candidate_slots: Int[Tensor, "row candidate"]
) -> tuple[Float[Tensor, "row 1+slot"], Float[Tensor, "row term 1+candidate"]]:
    """Return the global branch's term of the logits, and the terms of the local branch."""
    if output.local_scores is None or output.local_weight is None or output.global_scores is None:
        global_actions = F.pad(1 + candidate_slots, (1, 0), value=STOP)
        return torch.zeros_like(output.logits), gather_rows(output.logits, global_actions)[:, None]
    local_scores = torch.stack(list(output.local_scores.values()), 1)
    return output.global_scores, local_scores * output.local_weight[:, None, None]


def _compute_attention_weights(output: PolicyOutput, nav: NavState) -> AttentionWeights:
    if output.compute_attention_weights is not None:
        return output.compute_attention_weights()
    row_count = len(output.logits)
    cls_attention = output.logits.new_ones(row_count, 1)
    return AttentionWeights(
        words=cls_attention if output.word_attention is None else output.word_attention.float(),
        instances=output.logits.new_zeros(row_count, 1 + nav.max_degree, 1),
        matched_words=nav.episodes.new_full((row_count, 1), UNKNOWN),
    )
