"""Zero-shot detection of the instruction's landmarks around each local action, and their effect on its score."""

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from gsvln.navigator.config import ModelConfig
from gsvln.navigator.model.layers import Intent, Packed
from gsvln.navigator.model.observation import Observation
from gsvln.navigator.model.progress import AttentionShift
from gsvln.navigator.model.state import PolicyState
from gsvln.navigator.model.word_index import WordMatcher
from gsvln.navigator.model.zones import (
    HEADING_ZONE_COUNT,
    INSTANCE_ZONE_COUNT,
    InstanceZones,
    compute_heading_directions,
    compute_heading_zones,
)
from gsvln.shared import geometry
from gsvln.shared.records import Objects, tokens

Evidence = Float[Tensor, "token word zone"]
"""Confidence in [0, 1) that a word's referent is in a zone of a local action."""


class LandmarkDetector(nn.Module):
    """Matches each word against the 36 views and, if `instances`, the map's instances. It has no parameters."""

    heading_directions: Float[Tensor, "heading 3"]

    def __init__(self, config: ModelConfig, instances: bool) -> None:
        super().__init__()
        self.register_buffer("heading_directions", compute_heading_directions(), persistent=False)
        self.views = WordMatcher(config.components, tokens.Views2d, "view_clip")
        self.instances = None
        self.zone_count = HEADING_ZONE_COUNT
        if instances:
            self.instances = WordMatcher(config.components, tokens.InstanceTokens, "instance_features", gain=1.4)
            self.zone_count += INSTANCE_ZONE_COUNT

    @torch.no_grad()
    def forward(
        self, obs: Observation, word_indices: Int[Tensor, "#row word"], instance_weights: InstanceZones | None
    ) -> Evidence:
        """Accumulate the word matches in each zone of each local action.

        Args:
            obs: The observation of each row.
            word_indices: The `WordIndex` entry of each instruction token.
            instance_weights: The weight of each instance in each zone, or None to match the views only.
        """
        view_matches = self.views(obs, word_indices)  # [row view word]
        heading_matches = view_matches.unflatten(1, (-1, geometry.HEADING_COUNT)).amax(1)  # [row heading word]
        heading_weights = compute_heading_zones(obs, self.heading_directions)  # [token zone heading]
        zone_matches = [4 * heading_weights @ obs.options.each(heading_matches)]
        if self.instances and instance_weights is not None:
            instance_matches = self.instances(obs, word_indices)  # [row instance word]
            zone_matches.append(2 * instance_weights @ obs.options.each(instance_matches))
        totals = torch.cat(zone_matches, 1).mT  # [token word zone]
        return totals / (1 + totals)


class LandmarkScorer(nn.Module):
    """Pools landmark evidence over the words before, at and after the current position in the instruction."""

    def __init__(self, config: ModelConfig, zone_count: int) -> None:
        super().__init__()
        self.query = nn.Linear(2 * config.width, config.width)
        self.shifts = AttentionShift(config.heads, means=(-6, 0, 4, 8), stds=(4, 3, 4, 20))
        self.gate = nn.Linear(config.width, zone_count)  # "With the sofa on your left" selects one zone.
        self.out = nn.Linear(config.heads * zone_count, config.width)
        self.score = nn.Linear(config.heads * zone_count, 1, bias=False)

    def forward(
        self,
        evidence: Evidence,
        intent: Intent,
        word_attention: Float[Tensor, "row word"],
        state: PolicyState,
        obs: Observation,
    ) -> tuple[Packed, Float[Tensor, " token"]]:
        """Pool `evidence` with `compute_word_weights`, and return an embedding and a score for each local action."""
        word_weights = self.compute_word_weights(intent, word_attention, state, obs)  # [row head word]
        zone_gates = 2 * self.gate(state.text.words).sigmoid()  # [episode word zone]
        action_weights = obs.options.each(word_weights)  # [token head word]
        gated_evidence = evidence * zone_gates.index_select(0, obs.options.episodes)  # [token word zone]
        pooled = (action_weights @ gated_evidence).flatten(1)  # [token head*zone]
        return self.out(pooled), self.score(pooled)[:, 0].float()

    def compute_word_weights(
        self, intent: Intent, word_attention: Float[Tensor, "row word"], state: PolicyState, obs: Observation
    ) -> Float[Tensor, "row head word"]:
        """Weight each word by its relevance to `intent` and by its offset from the current `word_attention`."""
        keys = state.instruction.keys.index_select(0, obs.options.step_index.episodes)  # [row head word head_dim]
        row_count, head_count, word_count, head_dim = keys.shape
        queries = self.query(intent).view(row_count, head_count, head_dim, 1)
        relevance = (keys @ queries)[..., 0].float() * head_dim**-0.5  # [row head word]
        gates = 2 * relevance.sigmoid()
        shifted_attention = word_attention @ self.shifts(word_count)  # [row head*word]
        return gates * shifted_attention.view(row_count, head_count, word_count)


class ObjectMentionEmbedding(nn.Module):
    """Embeds whether the instruction mentions each REVERIE object, and in which learned role."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.match = WordMatcher(config.components, Objects, "features")
        self.roles = nn.Linear(config.width, config.heads)
        self.out = nn.Linear(config.heads, config.width)

    def forward(self, state: PolicyState, obs: Observation) -> Float[Tensor, "row object width"]:
        """Match the objects in `obs` against the instruction in `state`, and embed the matches by role."""
        assert state.word_indices is not None
        episodes = obs.options.step_index.episodes
        roles = self.roles(state.text.words).sigmoid().index_select(0, episodes)  # [row word role]
        matches = self.match(obs, state.word_indices[episodes])  # [row object word]
        return self.out(4 * matches @ roles)
