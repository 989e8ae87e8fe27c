"""Multi-Level Action Prediction: from the instruction, the current viewpoint and the topological map to action logits.

    instruction            36 views                      Gaussian map: scene, view and instance tokens
    [episode word width]   [row 36 component]            [row component] [row 36 component] [row instance component]
      │                      │                             │
      │                    PanoramaEmbedding + position  level module + position
      │                    + SurroundingsEmbedding         │
      │                      │ [token width]               │ [token width]
      ├──> LandmarkDetector  │                             │
      │      │  │ [token word zone]                        │
      │      │  └──────────> + LandmarkScorer              │
      │      v               │                             │
      ├──> ProgressTracker <─┤                             │
      │      │ intent        │                             │
      │      │ [row 2*width] v                             v
      ├──────┼────────────> MLT (B1)                      MLT for each level (equations 9 to 11)
      │      │               │ score [token]               │ score [token]
      │      │               └─────────────> + <───────────┘ local branch (equation 12)
      │      │                               │ each node keeps the embedding and score of its latest observation
      │      │                 ┌─────────────┤
      │      │    [slot width] v             v [slot]
      └──────┴──> global branch: MLT ─────> gate (B2) ──> logits [row 1+slot]: STOP, or move to an observed node

A row is one step of one episode, a token is a packed local action (STOP or a candidate; see packing.py), and a slot is
a node of the topological map. `forward` takes any range of steps: one in a rollout, and whole trajectories in training.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor, nn

from gsvln.navigator.batches import gather_rows
from gsvln.navigator.config import SURROUNDINGS, ModelConfig
from gsvln.navigator.data.feature_store import FeatureStore, ViewpointFeatures
from gsvln.navigator.environment.actions import STOP, compute_action_id
from gsvln.navigator.environment.state import NavState
from gsvln.navigator.environment.tasks import Task
from gsvln.navigator.model.attention import KeyValueCache, compute_padding_bias
from gsvln.navigator.model.embeddings import encode_positions
from gsvln.navigator.model.history import History, build_position_embedding, compute_log_distances, encode_history
from gsvln.navigator.model.indexing import (
    build_observation,
    compute_action_indices,
    concatenate_steps,
    select_node_actions,
)
from gsvln.navigator.model.interface import NavigationPolicy
from gsvln.navigator.model.landmarks import Evidence, LandmarkDetector, LandmarkScorer, ObjectMentionEmbedding
from gsvln.navigator.model.layers import Intent, MultiLayerTransformer, Packed, build_normed_linear
from gsvln.navigator.model.levels import (
    InstanceLevel,
    ObjectEmbedding,
    PanoramaEmbedding,
    build_level,
    get_level_key,
    pack_level_output,
)
from gsvln.navigator.model.observation import Observation
from gsvln.navigator.model.packing import Packing
from gsvln.navigator.model.progress import ProgressTracker
from gsvln.navigator.model.state import AttentionWeights, PolicyOutput, PolicyState, lookup_actions
from gsvln.navigator.model.surroundings import SurroundingsEmbedding
from gsvln.navigator.model.text import InstructionTokenizer, TextBatch, TextEncoder
from gsvln.navigator.model.word_index import WordIndex, WordVectors
from gsvln.navigator.model.zones import InstanceZones, compute_instance_zones
from gsvln.shared.records import Objects

Scores = Float[Tensor, " token"]


class ActionEmbeddings(NamedTuple):
    """The embeddings of the observation that do not depend on the instruction."""

    positions: Packed
    views: Packed  # includes the surroundings
    headings: Float[Tensor, "row heading width"]
    panoramas: Float[Tensor, "row width"]
    zones: InstanceZones | None


class Alignment(NamedTuple):
    """The alignment of the instruction with the trajectory so far."""

    intent: Intent
    word_attention: Float[Tensor, "row word"]
    evidence: Evidence | None


class Policy(NavigationPolicy):
    """The paper's navigator, with DUET's local and global branches. Submodule names are checkpoint keys.

    Args:
        text: The instruction encoder.
        config: The architecture.
        task: The task, which sets the step limit, object grounding, and whether nodes may be revisited.
        feature_dim: The dimension of the widest stored features, before PCA.
    """

    def __init__(self, text: TextEncoder, config: ModelConfig, task: Task, feature_dim: int) -> None:
        super().__init__(text, config, task, feature_dim)
        width = config.width
        has_surroundings = SURROUNDINGS in config.levels
        self.keys_and_values = nn.Linear(width, 2 * width)
        self.option_position = build_position_embedding(config)  # of local actions
        self.node_position = build_position_embedding(config)
        self.views = PanoramaEmbedding(config)
        self.surroundings = SurroundingsEmbedding(config) if has_surroundings else None

        # Instruction alignment: the landmark detector, its word index and scorer, and the progress tracker.
        self.sightings = LandmarkDetector(config, instances=has_surroundings) if config.match_words else None
        if self.sightings:
            self.lexicon = WordIndex()
            self.landmarks = LandmarkScorer(config, self.sightings.zone_count)
        self.progress = ProgressTracker(config, self.sightings.zone_count if self.sightings else 0)

        # The local branch.
        if config.intent_mlp:
            self.intent_mlp = nn.Sequential(
                build_normed_linear(3 * width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
            )
        self.views_mlt = MultiLayerTransformer(config, config.layers)
        self.levels = nn.ModuleDict({get_level_key(name): build_level(name, config) for name in config.scored_levels})
        self.level_mlts = nn.ModuleDict(
            {key: MultiLayerTransformer(config, config.level_layers, scores_only=True) for key in self.levels}
        )

        # The global branch, and the gate that fuses the two.
        if config.memory_layers:
            self.distance_bias = nn.Parameter(-torch.linspace(0, 1, config.heads)[:, None, None])
        self.memory_mlt = MultiLayerTransformer(config, config.memory_layers, scores_only=True)
        self.gate = nn.Linear(2 * width, 1)

        if task.has_objects:
            self.objects = ObjectEmbedding(config)
            self.objects_mlt = MultiLayerTransformer(config, 1)
            self.named_objects = ObjectMentionEmbedding(config) if config.match_words else None

    def calibrate_buffers(
        self, sample: FeatureStore, word_vectors: WordVectors | None, tokenizer: InstructionTokenizer
    ) -> None:
        """Fit the PCAs on the unreduced `sample`, and index and project `word_vectors`, before training."""
        super().calibrate_buffers(sample, word_vectors, tokenizer)
        if word_vectors:
            self.lexicon.set_words(word_vectors.words, tokenizer)

    def create_state(
        self, text: TextBatch, max_degree: int, mirrored: Bool[Tensor, " episode"] | None = None
    ) -> PolicyState:
        """Create the recurrent state for a batch of episodes.

        Args:
            text: The encoded instructions.
            max_degree: The maximum number of candidates of a node.
            mirrored: The episodes that are flipped horizontally, if any.
        """
        episode_count, word_count, _ = text.words.shape
        max_steps = self.task.max_decisions
        action_count = compute_action_id(max_steps, STOP, max_degree)  # the first id that no trajectory reaches
        keys, values = self.keys_and_values(text.words).chunk(2, -1)  # [episode word width]
        mirror_sign = torch.ones(episode_count, device=keys.device) - (0 if mirrored is None else 2 * mirrored)
        # Before the first step, the attention is on [CLS], whose embedding is also the initial hidden state.
        return PolicyState(
            text=text,
            word_indices=self.lexicon(text.ids) if self.sightings else None,
            word_attention=F.pad(mirror_sign.new_ones(episode_count, 1, 1), (0, word_count - 1, 0, max_steps)),
            instruction=KeyValueCache.from_projections(
                keys, values, compute_padding_bias(text.valid), self.config.heads
            ),
            feature_mask=F.dropout(torch.ones_like(keys[:, 0]), self.config.feature_dropout, self.training),
            mirror_sign=mirror_sign,
            hidden_states=F.pad(text.words[:, :1].float().tanh(), (0, 0, 0, max_steps)),
            candidate_embeds=keys.new_zeros(episode_count, action_count, self.config.width),
            node_embeds=keys.new_zeros(episode_count, action_count, self.config.width),
            local_scores=mirror_sign.new_zeros(episode_count, action_count),
        )

    def predict_step(self, state: PolicyState, nav: NavState, features: ViewpointFeatures) -> PolicyOutput:
        """Run `forward` on one step."""
        return self(state, nav, features)

    def replay_steps(self, state: PolicyState, steps: Sequence[NavState], store: FeatureStore) -> PolicyOutput:
        """Run `forward` on all `steps` in one pass, which is several times faster than one step at a time."""
        nav = concatenate_steps(steps)
        return self(state, nav, store.gather_features(nav.topological_map.current_node))

    def forward(self, state: PolicyState, nav: NavState, features: ViewpointFeatures) -> PolicyOutput:
        """Predict the action logits of each row.

        Args:
            state: The recurrent state, which this call updates in place.
            nav: The topological map and the candidates of each row.
            features: The tokens of each row's current viewpoint.
        """
        obs = build_observation(state, nav, features)
        history = encode_history(nav)
        action_indices = compute_action_indices(nav, obs.options)

        embeds = self.embed_actions(nav, obs, history)
        state.candidate_embeds[action_indices] = embeds.positions + embeds.views
        alignment = self.align_instruction(state, nav, obs, embeds)

        # The local branch: the 2D score (B1) and the score of each map level (9 to 11), added up (12).
        node_embeds, view_scores, object_logits = self.score_views(state, obs, embeds, alignment)
        node_embeds, level_scores = self.score_levels(state, obs, embeds.positions, node_embeds, alignment.intent)
        local_scores = {"2d": view_scores, **level_scores}
        state.node_embeds[action_indices] = node_embeds.to(state.node_embeds.dtype)
        state.local_scores[action_indices] = torch.stack(list(local_scores.values())).sum(0)

        # The global branch over all observed nodes, fused with the local branch (B2).
        nodes = Packing(nav.topological_map.is_observed, obs.options.step_index)
        global_scores = self.score_nodes(state, nav, obs, nodes, history, alignment.intent)
        logits, local_weight, global_term = self.combine_branches(state, nav, nodes, global_scores, alignment.intent)

        padded_scores = {name: obs.options.to_rows(scores) for name, scores in local_scores.items()}
        compute_attention = partial(self._compute_attention_weights, state, obs, alignment, embeds.zones)
        return PolicyOutput(
            logits,
            object_logits,
            extras={"intent": alignment.intent},
            local_scores=padded_scores,
            local_weight=local_weight,
            global_scores=global_term,
            compute_attention_weights=compute_attention,
        )

    def embed_actions(self, nav: NavState, obs: Observation, history: History) -> ActionEmbeddings:
        """Embed each local action: its position and `history`, its 2D view, and the map's instances around it."""
        actions = obs.options
        action_slots = torch.cat([nav.topological_map.current_slot[:, None], nav.candidate_slots], 1)  # [row action]
        position_encodings = encode_positions(obs.action_offsets_m, actions.each(obs.orientation))
        history_encodings = actions.from_rows(gather_rows(history, action_slots))
        positions = self.option_position(torch.cat([position_encodings, history_encodings], -1))

        views, headings = self.views(obs)
        panoramas = headings.mean(1)
        zones = None
        if self.surroundings:
            zones = compute_instance_zones(obs)
            surroundings = self.surroundings(obs, zones).to(views.dtype)  # [token width]
            views = views + surroundings
            panoramas = panoramas + surroundings.index_select(0, actions.first_tokens)
        return ActionEmbeddings(positions, views, headings, panoramas, zones)

    def align_instruction(
        self, state: PolicyState, nav: NavState, obs: Observation, embeds: ActionEmbeddings
    ) -> Alignment:
        """Detect the instruction's landmarks in `obs`, and advance the progress tracker in `state`."""
        evidence = None
        stop_evidence = None
        if self.sightings and state.word_indices is not None:
            evidence = self.sightings(obs, state.word_indices[nav.episodes], embeds.zones)
            stop_evidence = evidence.index_select(0, obs.options.first_tokens)  # [row word zone]
        intent, word_attention = self.progress(state, nav, obs.options.step_index, embeds.panoramas, stop_evidence)
        return Alignment(intent, word_attention, evidence)

    def score_views(
        self, state: PolicyState, obs: Observation, embeds: ActionEmbeddings, alignment: Alignment
    ) -> tuple[Packed, Scores, Float[Tensor, "row object"] | None]:
        """Compute the 2D score (B1). Return each local action's embedding and score, and REVERIE's object logits."""
        actions = obs.options
        intent, word_attention, evidence = alignment
        tokens = embeds.positions + embeds.views + self.views.pool_headings(intent, embeds.headings, obs)
        object_logits = None
        if self.task.has_objects:
            # The grounded object tells STOP whether the target is visible.
            object_logits, target_embeds = self.score_objects(state, obs, intent)
            tokens = tokens + actions.each(target_embeds) * (actions.columns == STOP)[:, None]
        landmark_scores = 0
        if evidence is not None:
            landmark_embeds, landmark_scores = self.landmarks(evidence, intent, word_attention, state, obs)
            tokens = tokens + landmark_embeds
        if self.config.intent_mlp:
            tokens = tokens + self.intent_mlp(torch.cat([tokens, actions.each(intent)], -1))
        tokens, scores = self.views_mlt(tokens, intent, actions, state.instruction)
        return tokens, scores + landmark_scores, object_logits

    def score_objects(
        self, state: PolicyState, obs: Observation, intent: Intent
    ) -> tuple[Float[Tensor, "row object"], Float[Tensor, "row width"]]:
        """Ground REVERIE's target (B5). Return the object logits, and the object embedding averaged under them."""
        valid = obs.features.valid[Objects]
        objects = Packing(valid, obs.options.step_index)
        tokens = self.objects(objects, obs)
        if self.named_objects:
            tokens = tokens + objects.from_rows(self.named_objects(state, obs))
        tokens, scores = self.objects_mlt(tokens, intent, objects, state.instruction)
        logits = objects.to_rows(scores) + compute_padding_bias(valid)[:, 0, 0]
        probabilities = (logits.softmax(1) * valid)[:, None]  # [row 1 object]
        return logits, (probabilities @ objects.to_rows(tokens))[:, 0]

    def score_levels(
        self, state: PolicyState, obs: Observation, positions: Packed, node_embeds: Packed, intent: Intent
    ) -> tuple[Packed, dict[str, Scores]]:
        """Score the local actions on each map level (9 to 11), and add the levels' embeddings to `node_embeds`."""
        scores = {}
        for name in self.config.scored_levels:
            key = get_level_key(name)
            level_embeds = pack_level_output(name, self.levels[key](intent, obs), obs)  # [token width]
            _, scores[name] = self.level_mlts[key](positions + level_embeds, intent, obs.options, state.instruction)
            node_embeds = node_embeds + level_embeds
        return node_embeds, scores

    def score_nodes(
        self, state: PolicyState, nav: NavState, obs: Observation, nodes: Packing, history: History, intent: Intent
    ) -> Scores:
        """Run the global branch: score the observed `nodes`, with self-attention biased by graph distance."""
        graph = nav.topological_map
        offsets_m = nodes.from_rows(graph.positions_m - gather_rows(graph.positions_m, graph.current_slot)[:, None])
        position_encodings = encode_positions(offsets_m, nodes.each(obs.orientation))
        positions = self.node_position(torch.cat([position_encodings, nodes.from_rows(history)], -1))
        action_ids = nodes.from_rows(select_node_actions(nav, use_stop=graph.is_visited))
        tokens = lookup_actions(state.node_embeds, nodes.episodes, action_ids) + positions
        bias: Tensor | float = 0.0
        if self.memory_mlt.layers:
            bias = self.distance_bias * compute_log_distances(graph.distances_m)[:, None]  # [row head slot slot]
        _, scores = self.memory_mlt(tokens, intent, nodes, state.instruction, bias)
        return scores

    def combine_branches(
        self, state: PolicyState, nav: NavState, nodes: Packing, global_scores: Scores, intent: Intent
    ) -> tuple[Float[Tensor, "row 1+slot"], Float[Tensor, " row"], Float[Tensor, "row 1+slot"]]:
        """Interpolate each node's latest local score and its global score with a learned gate, as DUET does.

        Returns:
            The action logits, the weight of the local scores in them, and the global branch's term of them.
        """
        graph = nav.topological_map
        is_current = F.one_hot(graph.current_slot, graph.nodes.shape[1]).bool()  # [row slot]
        gate = self.gate(intent)[:, 0].float().sigmoid()  # [row]
        action_ids = nodes.from_rows(select_node_actions(nav, use_stop=is_current))
        local_scores = lookup_actions(state.local_scores, nodes.episodes, action_ids)
        node_logits = nodes.to_rows(2 * torch.lerp(local_scores, global_scores, nodes.each(gate)))  # [row slot]
        global_term = 2 * gate[:, None] * nodes.to_rows(global_scores.detach())

        # STOP takes the score of the current node. Only a path-following task (R4R) may revisit a node.
        is_allowed = graph.is_observed & ~(is_current if self.task.follows_path else graph.is_visited)
        current_slot = graph.current_slot[:, None]
        logits = torch.cat(
            [gather_rows(node_logits, current_slot), node_logits.masked_fill(~is_allowed, -torch.inf)], 1
        )
        return logits, 2 - 2 * gate, torch.cat([gather_rows(global_term, current_slot), global_term], 1)

    def _compute_attention_weights(
        self, state: PolicyState, obs: Observation, alignment: Alignment, zones: InstanceZones | None
    ) -> AttentionWeights:
        """Attribute each local action to instances: by landmark matches, or else by the instance level's attention."""
        intent, word_attention, _ = alignment
        if self.sightings and self.sightings.instances and state.word_indices is not None and zones is not None:
            matches = self.sightings.instances(obs, state.word_indices[obs.options.step_index.episodes])
            word_weights = self.landmarks.compute_word_weights(intent, word_attention, state, obs).mean(1)
            match_weights, matched_words = (matches * word_weights[:, None]).max(2)  # [row instance]
            weights = obs.options.to_rows(zones.amax(1)) * match_weights[:, None]  # [row action instance]
            return AttentionWeights(word_attention, weights, matched_words)
        weights = torch.zeros_like(obs.action_directions[..., :1])
        if "instance" in self.levels:
            weights = cast(InstanceLevel, self.levels["instance"]).compute_weights(intent, obs)
        return AttentionWeights(word_attention, weights, torch.full_like(weights[:, 0], -1, dtype=torch.long))
