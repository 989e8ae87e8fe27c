"""The losses of pretraining (B3 to B5), and of fine-tuning with teacher forcing and DAgger.

A micro-batch's loss is normalized by the global batch, so the accumulated gradients do not depend on the partition.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from gsvln.navigator.agent import Navigator
from gsvln.navigator.batches import gather_rows
from gsvln.navigator.config import TrainConfig
from gsvln.navigator.data.episodes import NO_OBJECT, Episode
from gsvln.navigator.data.mirroring import can_mirror
from gsvln.navigator.environment.actions import STOP, compute_action_id
from gsvln.navigator.environment.expert import Expert
from gsvln.navigator.model.attention import KeyValueCache, compute_padding_bias
from gsvln.navigator.model.layers import build_normed_linear
from gsvln.navigator.model.packing import round_up_size
from gsvln.navigator.model.policy import Policy
from gsvln.navigator.model.state import PolicyState
from gsvln.navigator.model.text import PADDING, InstructionTokenizer, TextBatch
from gsvln.navigator.rollout import RolloutStep, run_rollout
from gsvln.navigator.training.losses import CustomLosses, LossInput

Losses = dict[str, Float[Tensor, ""]]


@dataclass(frozen=True)
class TrainingBatch:
    """Episodes with their augmentations: horizontal flip and word dropout."""

    episodes: Sequence[Episode]
    ids: Int[Tensor, "episode word"]  # token ids, with "left" and "right" swapped where `mirrored`
    masked: Bool[Tensor, "episode word"]
    mirrored: Bool[Tensor, " episode"]
    teacher_forced: Bool[Tensor, " episode"]  # in fine-tuning
    # Statistics of the global batch, which a micro-batch retains.
    episode_count: int
    masked_count: int
    distinct_ids: Int[Tensor, " choice"]  # sorted

    @staticmethod
    def from_episodes(
        episodes: Sequence[Episode], tokenizer: InstructionTokenizer, config: TrainConfig, rng: np.random.Generator
    ) -> "TrainingBatch":
        """Encode `episodes` with `tokenizer`, and draw their augmentations from `rng` at the rates in `config`."""
        token_ids = tokenizer.encode_batch(episodes)
        is_selected = rng.random(len(episodes)) < config.mirror_share
        is_mirrorable = [can_mirror(tokenizer.decode_instruction(episode)) for episode in episodes]
        mirrored = torch.from_numpy(is_selected & is_mirrorable)
        token_ids = tokenizer.mirrored_ids[token_ids].where(mirrored[:, None], token_ids)
        is_dropped = torch.from_numpy(rng.random(token_ids.shape) < config.word_dropout)
        masked = is_dropped & (token_ids > tokenizer.mask_id)  # Special tokens are never masked.
        return TrainingBatch(
            episodes=episodes,
            ids=token_ids,
            masked=masked,
            mirrored=mirrored,
            teacher_forced=torch.arange(len(episodes)) % 2 == 1,
            episode_count=len(episodes),
            masked_count=int(masked.sum()),
            distinct_ids=token_ids.unique(),
        )

    def slice_rows(self, rows: range, device: torch.device) -> "TrainingBatch":
        """Return the micro-batch of `rows` on `device`, without surplus padding."""
        row_slice = slice(rows.start, rows.stop)
        length = round_up_size(int((self.ids[row_slice] != PADDING).sum(1).max()))
        return replace(
            self,
            episodes=self.episodes[row_slice],
            ids=self.ids[row_slice, :length].to(device),
            masked=self.masked[row_slice, :length].to(device),
            mirrored=self.mirrored[row_slice].to(device),
            teacher_forced=self.teacher_forced[row_slice].to(device),
            distinct_ids=self.distinct_ids.to(device),
        )

    def encode_instructions(self, navigator: Navigator) -> TextBatch:
        """Encode the instructions with the policy of `navigator`, after replacing the masked tokens by [MASK]."""
        return navigator.policy.encode_instructions(self.ids.masked_fill(self.masked, navigator.tokenizer.mask_id))


class MlmHead(nn.Module):
    """Masked language modelling (MLM): predicts a masked token from its context and the trajectory, in pretraining."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        width = policy.config.width
        vocabulary_size, embedding_dim = policy.text.word_vectors.shape
        self.head_count = policy.config.heads
        self.query = nn.Linear(width, width)
        self.route = build_normed_linear(2 * width, 2 * width)  # the keys and values of the trajectory's steps
        self.transform = nn.Sequential(nn.Linear(2 * width, embedding_dim), nn.GELU(), nn.LayerNorm(embedding_dim))
        self.bias = nn.Parameter(torch.zeros(vocabulary_size))

    def forward(
        self,
        batch: TrainingBatch,
        token_embeds: Float[Tensor, "episode word width"],
        step_embeds: Float[Tensor, "episode step 2*width"],
        step_mask: Bool[Tensor, "episode step"],
        output_embeds: Float[Tensor, "vocabulary hidden"],
    ) -> Float[Tensor, ""]:
        """Return the cross-entropy over the global batch's distinct tokens, about 1% of the vocabulary.

        Args:
            batch: The micro-batch.
            token_embeds: Its encoded instructions.
            step_embeds: The hidden state and the action's embedding at every step of its ground-truth paths.
            step_mask: False for padding steps.
            output_embeds: The embedding of every token, to which the output layer is tied.
        """
        keys, values = self.route(step_embeds).chunk(2, -1)
        trajectory = KeyValueCache.from_projections(keys, values, compute_padding_bias(step_mask), self.head_count)
        context = trajectory.compute_attention(self.query(token_embeds))  # [episode word width]
        masked_embeds = torch.cat([token_embeds, context], -1)[batch.masked]  # [masked 2*width]
        choices = batch.distinct_ids
        logits = F.linear(self.transform(masked_embeds), output_embeds[choices], self.bias[choices]).float()
        labels = torch.searchsorted(choices, batch.ids[batch.masked])
        return F.cross_entropy(logits, labels, reduction="sum") / max(batch.masked_count, 1)


def compute_pretraining_losses(
    navigator: Navigator, mlm_head: MlmHead | None, batch: TrainingBatch, custom_losses: CustomLosses | None = None
) -> Losses:
    """Compute action prediction, object grounding and MLM in one teacher-forced pass along the ground-truth paths.

    Args:
        navigator: The navigator to train.
        mlm_head: The MLM head, or None if the policy is not a `Policy`, whose state it reads.
        batch: A micro-batch.
        custom_losses: The user's additional losses.
    """
    text = batch.encode_instructions(navigator)
    state = navigator.policy.create_state(text, navigator.graph.degree, batch.mirrored)
    follows_path = torch.ones_like(batch.mirrored)
    expert = Expert.from_episodes(batch.episodes, navigator.graph, follows_path)
    steps = list(run_rollout(navigator, batch.episodes, None, expert))
    rollout = _Rollout(batch, expert, steps, follows_path / batch.episode_count, is_pretraining=True)
    losses = _compute_imitation_losses(navigator, state, rollout, custom_losses)
    if mlm_head is not None:
        step_embeds = _embed_steps(cast(PolicyState, state), steps)
        step_mask = torch.arange(len(steps), device=step_embeds.device) <= expert.goal_index[:, None]
        losses["mlm"] = mlm_head(batch, text.words, step_embeds, step_mask, navigator.policy.text.word_vectors)
    return losses


def compute_finetuning_losses(
    navigator: Navigator, batch: TrainingBatch, config: TrainConfig, custom_losses: CustomLosses | None = None
) -> Losses:
    """Compute the imitation losses with teacher forcing on half of the episodes, and with DAgger on the others.

    Args:
        navigator: The navigator to train.
        batch: A micro-batch.
        config: DAgger's beta (`expert_share`), and the weight of the teacher-forced episodes.
        custom_losses: The user's additional losses.
    """
    policy = navigator.policy
    text = batch.encode_instructions(navigator)
    expert = Expert.from_episodes(batch.episodes, navigator.graph, batch.teacher_forced | policy.task.follows_path)
    with torch.no_grad():
        beta = torch.where(batch.teacher_forced, 1.0, config.expert_share)
        sampling_state = policy.create_state(text, navigator.graph.degree, batch.mirrored)
        steps = list(run_rollout(navigator, batch.episodes, sampling_state, expert, beta))
        del sampling_state
    torch.clear_autocast_cache()  # It holds weights that were cast without gradients.
    episode_weights = torch.where(batch.teacher_forced, config.teacher_weight, 1.0) * 2 / batch.episode_count
    state = policy.create_state(text, navigator.graph.degree, batch.mirrored)
    rollout = _Rollout(batch, expert, steps, episode_weights, is_pretraining=False)
    return _compute_imitation_losses(navigator, state, rollout, custom_losses)


@dataclass(frozen=True)
class _Rollout:
    """The finished trajectories of a micro-batch, with the teacher's action at every step."""

    batch: TrainingBatch
    expert: Expert
    steps: list[RolloutStep]
    episode_weights: Float[Tensor, " episode"]
    is_pretraining: bool


def _compute_imitation_losses(
    navigator: Navigator, state: Any, rollout: _Rollout, custom_losses: CustomLosses | None
) -> Losses:
    """Replay `rollout` with gradients from the initial `state`, and compare the predictions with the teacher's."""
    nav_steps = [step.nav for step in rollout.steps]
    output = navigator.policy.replay_steps(state, nav_steps, navigator.feature_store)
    teacher_actions = torch.cat([step.expert_action for step in rollout.steps if step.expert_action is not None])
    episode_indices = torch.cat([nav.episodes for nav in nav_steps])  # [row]
    row_weights = rollout.episode_weights[episode_indices]
    # A ground-truth path that revisits a node has a teacher action that R2R forbids. That step has no loss.
    action_nll = F.cross_entropy(output.logits, teacher_actions, reduction="none")
    losses = {"action": (action_nll.where(~action_nll.isinf(), 0) * row_weights).sum()}
    if output.object_logits is None and not custom_losses:
        return losses

    nodes = torch.cat([nav.topological_map.current_node for nav in nav_steps])  # [row]
    if output.object_logits is not None:
        object_ids = navigator.feature_store.gather_object_ids(nodes)  # [row object]
        is_target = (object_ids == rollout.expert.target_object_id[episode_indices, None]) & (object_ids != NO_OBJECT)
        is_target_visible, target_indices = is_target.max(1)
        object_nll = F.cross_entropy(output.object_logits, target_indices, reduction="none")
        losses["grounding"] = (object_nll * is_target_visible * row_weights).sum()
    if custom_losses:
        goals = rollout.expert.ground_truth_path[episode_indices, -1]
        inputs = LossInput(
            policy=navigator.policy,
            output=output,
            teacher_actions=teacher_actions,
            goal_distances_m=navigator.graph.get_distances_m(goals, nodes),
            episode_indices=episode_indices,
            steps=torch.cat([nav.steps for nav in nav_steps]),
            episodes=rollout.batch.episodes,
            is_pretraining=rollout.is_pretraining,
        )
        losses |= custom_losses(inputs, row_weights, len(inputs.episodes) / rollout.batch.episode_count)
    return losses


def _embed_steps(state: PolicyState, steps: Sequence[RolloutStep]) -> Float[Tensor, "episode step 2*width"]:
    """Concatenate the hidden state and the embedding of the action taken, at all `steps` that filled `state`."""
    action_ids = state.mirror_sign.new_zeros(len(state.mirror_sign), len(steps), dtype=torch.long)
    for step_index, step in enumerate(steps):
        stop_id = compute_action_id(step_index, STOP, step.nav.max_degree)
        ids_by_global_action = F.pad(step.nav.topological_map.last_action_ids, (1, 0), value=stop_id)
        action_ids[step.nav.episodes, step_index] = gather_rows(ids_by_global_action, step.action)
    hidden_states = state.hidden_states[:, 1 : 1 + len(steps)]
    return torch.cat([hidden_states, gather_rows(state.candidate_embeds, action_ids)], -1)
