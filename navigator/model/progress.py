"""The recurrent part of the policy, which tracks the agent's progress through the instruction."""

from collections.abc import Sequence

import torch
from einops import rearrange
from jaxtyping import Float
from torch import Tensor, nn

from gsvln.navigator.batches import gather_rows
from gsvln.navigator.config import ModelConfig
from gsvln.navigator.environment.actions import get_action_step
from gsvln.navigator.environment.state import NavState
from gsvln.navigator.model.layers import Intent
from gsvln.navigator.model.packing import StepIndex
from gsvln.navigator.model.state import PolicyState, lookup_actions

MAX_SHIFT = 24  # In words. Longer shifts share the weight of this one.
LOGIT_SCALE = 4.0  # Scales small parameters, so that their effective learning rate matches that of the matrices.


class AttentionShift(nn.Module):
    """A learned transition kernel over word offsets, for each attention head.

    Args:
        head_count: The number of attention heads.
        means: The initial kernels are Gaussians with these means in words, assigned to the heads cyclically.
        stds: The standard deviations of those Gaussians.
    """

    def __init__(self, head_count: int, means: Sequence[int], stds: Sequence[int]) -> None:
        super().__init__()
        mean, std = torch.tensor([means, stds])[:, torch.arange(head_count) % len(means), None]  # [head 1]
        log_weights = -0.5 * ((torch.arange(-MAX_SHIFT, MAX_SHIFT + 1) - mean) / std).square()  # [head shift]
        # Stored flat, because the optimizer applies weight decay to matrices only.
        self.logits = nn.Parameter(log_weights.clamp(min=-5).flatten() / LOGIT_SCALE)

    def forward(self, word_count: int) -> Float[Tensor, "word head*word"]:
        """Return the unnormalized transition weights between all pairs of `word_count` positions."""
        positions = torch.arange(word_count, device=self.logits.device)
        shift_indices = (positions - positions[:, None]).clamp(-MAX_SHIFT, MAX_SHIFT) + MAX_SHIFT  # [source target]
        weights = (LOGIT_SCALE * self.logits).exp().view(-1, 2 * MAX_SHIFT + 1)  # [head shift]
        return rearrange(weights[:, shift_indices], "head source target -> source (head target)")


class ProgressTracker(nn.Module):
    """Two GRU cells with location-aware attention over the instruction between them.

    The first cell reads the last move and the panorama, its state attends to the words, and the second cell reads the
    result. The attention is biased by the shifted previous attention and by the visible landmarks. Each step continues
    from the step at which its node was last observed, so backtracking discards the state of the abandoned branch.

    Args:
        config: The architecture.
        zone_count: The number of zones in the landmark evidence, or 0 without a landmark detector.
    """

    def __init__(self, config: ModelConfig, zone_count: int) -> None:
        super().__init__()
        width = config.width
        self.visual_cell = nn.GRUCell(2 * width, width)
        self.text_cell = nn.GRUCell(width, width)
        self.query = nn.Linear(width, width)
        self.shifts = None
        if config.align_words:
            self.shifts = AttentionShift(config.heads, means=(0, 3, 6, 8), stds=(3, 4, 6, 20))
        if zone_count:
            self.cue = nn.Linear(zone_count, config.heads, bias=False)  # evidence to attention bias
            self.sense = nn.Linear(config.heads * zone_count, width, bias=False)  # attended evidence to embedding

    def forward(
        self,
        state: PolicyState,
        nav: NavState,
        step_index: StepIndex,
        panoramas: Float[Tensor, "row width"],
        evidence: Float[Tensor, "row word zone"] | None,
    ) -> tuple[Intent, Float[Tensor, "row word"]]:
        """Run the recurrence over the steps of `nav`.

        Args:
            state: The recurrent state, whose hidden states and word attention this call writes in place.
            nav: The topological map of each row.
            step_index: The episode and step of each row.
            panoramas: The pooled embedding of each row's viewpoint.
            evidence: The landmark evidence at that viewpoint, if the policy has a landmark detector.

        Returns:
            The intent, and the attention over words averaged over heads.
        """
        has_moved = nav.steps > 0
        arrival_ids = gather_rows(
            nav.topological_map.last_action_ids, nav.topological_map.current_slot
        )  # the local action that led to the current node
        moves = lookup_actions(state.candidate_embeds, nav.episodes, arrival_ids) * has_moved[:, None]

        # The recurrence is sequential, so the rows are rearranged to [step episode ...].
        visual_inputs = step_index.to_grid(torch.cat([moves, panoramas], -1).float())
        parent_indices = step_index.to_grid((1 + get_action_step(arrival_ids, nav.max_degree)) * has_moved)
        transitions = self.shifts(state.word_attention.shape[2]) if self.shifts else None
        if evidence is not None:
            evidence = step_index.to_grid(evidence)
            evidence_biases = (LOGIT_SCALE * self.cue(evidence).mT.float()).unbind()  # [episode head word] per step

        episodes = torch.arange(step_index.episode_count, device=nav.steps.device)
        intents = []
        word_attentions = []
        step_inputs = zip(nav.step_range, visual_inputs, parent_indices, strict=True)
        for offset, (step, visual_input, parent_index) in enumerate(step_inputs):
            hidden = _apply_cell(self.visual_cell, visual_input, state.hidden_states[episodes, parent_index])

            logits = state.instruction.compute_logits(self.query(hidden)[:, None])[
                :, :, 0
            ].float()  # [episode head word]
            if transitions is not None:
                prior = state.word_attention[episodes, parent_index] @ transitions  # [episode head*word]
                logits = logits + prior.float().view_as(logits).log()
            if evidence is not None:
                logits = logits + evidence_biases[offset]
            weights = logits.softmax(-1)

            text_context = state.instruction.aggregate_values(weights[:, :, None])[:, 0]  # [episode width]
            if evidence is not None:
                text_context = text_context + self.sense(LOGIT_SCALE * (weights @ evidence[offset]).flatten(1))
            hidden = _apply_cell(self.text_cell, text_context, hidden)
            word_attention = weights.mean(1)  # [episode word]

            state.hidden_states[:, 1 + step] = hidden
            state.word_attention[:, 1 + step] = word_attention
            intents.append(torch.cat([hidden.to(text_context.dtype), text_context], -1))
            word_attentions.append(word_attention)
        return step_index.from_grid(torch.stack(intents)), step_index.from_grid(torch.stack(word_attentions))


def _apply_cell(
    cell: nn.GRUCell, inputs: Float[Tensor, "episode input_dim"], hidden: Float[Tensor, "episode width"]
) -> Float[Tensor, "episode width"]:
    """Run `cell` in float32, because rounding errors would accumulate over the steps."""
    with torch.autocast(hidden.device.type, enabled=False):
        return cell(inputs.float(), hidden)
