"""The input of a custom policy: one step of a batch of episodes, as padded tensors in the agent's egocentric frame."""

from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Shaped
from torch import Tensor

from gsvln.navigator.batches import gather_rows
from gsvln.navigator.data.feature_store import ViewpointFeatures
from gsvln.navigator.environment.state import NavState
from gsvln.navigator.environment.tasks import Task
from gsvln.navigator.model.embeddings import encode_positions
from gsvln.navigator.model.history import encode_history
from gsvln.navigator.model.text import TextBatch
from gsvln.shared import geometry
from gsvln.shared.records import Objects
from gsvln.shared.records.tokens import InstanceTokens, Views2d


@dataclass(frozen=True)
class TokenSet:
    """A padded set of visual tokens. Padding has finite values."""

    features: Float[Tensor, "batch token component"]  # the maps' encoder's vectors, in `config.components` dimensions
    positions: Float[Tensor, "batch token 12"]  # see `PolicyInput.encode_positions`
    mask: Bool[Tensor, "batch token"]  # False for padding


@dataclass(frozen=True)
class NodeSet:
    """The topological map. A node keeps its slot throughout an episode, but the slot count changes between steps."""

    positions: Float[Tensor, "batch slot 12"]  # see `PolicyInput.encode_positions`
    history: Float[Tensor, "batch slot 9"]  # path lengths, detour cost and visit history; see `encode_history`
    distances_m: Float[Tensor, "batch slot slot"]  # along the shortest known paths; zero for padding
    is_visited: Bool[Tensor, "batch slot"]
    is_current: Bool[Tensor, "batch slot"]
    mask: Bool[Tensor, "batch slot"]  # False for padding


@dataclass(frozen=True)
class PolicyInput:
    """The observation at one step. The batch holds the episodes that have not ended.

    The properties are egocentric: in an episode that training flips horizontally they are flipped too, so they agree
    with the swapped "left" and "right" of `instructions`. `records` and `nav` are in world axes and are never flipped,
    so pass their vectors through `encode_positions`.

    A local action is STOP (0) or the candidate c (1 + c). A global action is STOP (0) or a move to slot s (1 + s).
    """

    instructions: TextBatch
    records: ViewpointFeatures  # of the current viewpoint, by record type, as in `records[ViewTokens]`
    nav: NavState
    mirror_sign: Float[Tensor, " batch"]  # −1 under horizontal flip, otherwise 1
    task: Task

    @property
    def step(self) -> int:
        """Return the index of this step, from 0."""
        return self.nav.step_range.start

    @cached_property
    def actions(self) -> TokenSet:
        """Return the local actions, with the view in their direction: straight ahead for STOP, then the candidates."""
        candidates = self.nav.candidates
        stop_features = self.views.features[:, geometry.HEADING_COUNT, None]  # [batch 1 component]
        candidate_features = gather_rows(self.records[Views2d].view_clip, candidates.views).float()
        features = torch.cat([stop_features, candidate_features], 1)
        positions = self.encode_positions(F.pad(candidates.offsets_m, (0, 0, 1, 0)))
        return TokenSet(features, positions, F.pad(candidates.valid, (1, 0), value=True))

    @cached_property
    def views(self) -> TokenSet:
        """Return the 36 views: 12 at each of −30°, 0° and 30° of elevation, clockwise from straight ahead."""
        heading = self.nav.topological_map.heading
        view_indices = torch.arange(geometry.VIEW_COUNT, device=heading.device)
        elevation_indices = view_indices // geometry.HEADING_COUNT
        turn_indices = view_indices % geometry.HEADING_COUNT
        heading_indices = (heading[:, None] / geometry.VIEW_STEP + self.mirror_sign[:, None] * turn_indices).round()
        stored_indices = elevation_indices * geometry.HEADING_COUNT + heading_indices.long() % geometry.HEADING_COUNT
        features = gather_rows(self.records[Views2d].view_clip, stored_indices).float()  # [batch view component]

        headings = heading_indices * geometry.VIEW_STEP  # [batch view]
        slopes = ((elevation_indices - 1) * geometry.VIEW_STEP).tan().expand_as(headings)
        directions = F.normalize(torch.stack([headings.sin(), headings.cos(), slopes], -1), dim=-1)
        return TokenSet(features, self.encode_positions(directions), torch.ones_like(headings, dtype=torch.bool))

    @cached_property
    def instances(self) -> TokenSet | None:
        """Return the Gaussian map's instances by direction, or None if no level in `config.levels` reads them."""
        if InstanceTokens not in self.records.records:
            return None
        record = self.records[InstanceTokens]
        positions = self.encode_positions(record.instance_directions)
        return TokenSet(record.instance_features.float(), positions, self.records.valid[InstanceTokens])

    @cached_property
    def objects(self) -> TokenSet | None:
        """Return REVERIE's visible objects by direction, in the order of the object logits, or None in other tasks."""
        if not self.task.has_objects:
            return None
        record = self.records[Objects]
        return TokenSet(record.features.float(), self.encode_positions(record.directions), self.records.valid[Objects])

    @cached_property
    def nodes(self) -> NodeSet:
        """Return the topological map: the visited nodes and their neighbours."""
        graph = self.nav.topological_map
        offsets_m = graph.positions_m - gather_rows(graph.positions_m, graph.current_slot)[:, None]
        return NodeSet(
            positions=self.encode_positions(offsets_m),
            history=encode_history(self.nav),
            distances_m=graph.distances_m.nan_to_num(posinf=0),
            is_visited=graph.is_visited,
            is_current=F.one_hot(graph.current_slot, graph.nodes.shape[1]).bool(),
            mask=graph.is_observed,
        )

    @cached_property
    def action_mask(self) -> Bool[Tensor, "batch 1+slot"]:
        """Return which global actions are allowed. Only a path-following task (R4R) may revisit a node."""
        is_excluded = self.nodes.is_current if self.task.follows_path else self.nodes.is_visited
        return F.pad(self.nodes.mask & ~is_excluded, (1, 0), value=True)

    def encode_positions(self, offsets_m: Float[Tensor, "batch token 3"]) -> Float[Tensor, "batch token 12"]:
        """Encode `offsets_m`, from the agent in world axes, relative to its heading and under any horizontal flip.

        The columns are the sines of 1, 2 and 3 times the clockwise relative heading, their cosines, and then the
        compressed rightward offset, forward offset, ground distance, height, elevation and absolute height.
        """
        orientation = torch.stack([self.nav.topological_map.heading, self.mirror_sign], -1)
        return encode_positions(offsets_m, orientation[:, None])

    def update_nodes(
        self, node_values: Shaped[Tensor, "batch _ *dims"] | None, action_values: Shaped[Tensor, "batch action *dims"]
    ) -> Shaped[Tensor, "batch slot *dims"]:
        """Write scores or embeddings of the local actions into the slots of the topological map, differentiably.

        Args:
            node_values: The previous step's result, from the recurrent state, or None for zeros.
            action_values: STOP's value goes to the current node, and a candidate's to its node if that move is allowed.

        Returns:
            The latest value of every node, with this step's slot count.
        """
        graph = self.nav.topological_map
        action_slots = torch.cat([graph.current_slot[:, None], self.nav.candidate_slots], 1)  # [batch action]
        slots = torch.arange(graph.nodes.shape[1], device=action_slots.device)
        is_adjacent, local_actions = (slots[:, None] == action_slots[:, None]).max(2)  # [batch slot]
        is_updated = (is_adjacent & self.action_mask[:, 1:]) | self.nodes.is_current
        new_values = gather_rows(action_values, local_actions)  # [batch slot *dims]
        trailing_axis_count = action_values.ndim - 2
        is_updated = is_updated.reshape(*is_updated.shape, *[1] * trailing_axis_count)
        if node_values is None:
            return new_values.masked_fill(~is_updated, 0)
        padding = [0, 0] * trailing_axis_count + [0, len(slots) - node_values.shape[1]]
        return new_values.where(is_updated, F.pad(node_values, padding))

    def convert_node_scores(self, node_scores: Float[Tensor, "batch slot"]) -> Float[Tensor, "batch 1+slot"]:
        """Convert `node_scores` to logits over the global actions. STOP takes the score of the current node."""
        stop_scores = gather_rows(node_scores, self.nav.topological_map.current_slot[:, None])
        return torch.cat([stop_scores, node_scores], 1).masked_fill(~self.action_mask, -torch.inf)

    def convert_action_scores(self, action_scores: Float[Tensor, "batch action"]) -> Float[Tensor, "batch 1+slot"]:
        """Convert `action_scores` of STOP and the candidates to logits over the global actions.

        The agent then never jumps to a distant node, and steps at which the teacher does so have no loss. To learn
        backtracking, keep the result of `update_nodes` in the recurrent state, and use `convert_node_scores`.
        """
        unreachable = action_scores.new_full(self.nodes.mask.shape, -torch.inf)
        return self.convert_node_scores(self.update_nodes(unreachable, action_scores))
