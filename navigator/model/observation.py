"""The policy's input at the current viewpoints, indexed by local action."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from gsvln.navigator.data.feature_store import ViewpointFeatures
from gsvln.navigator.environment.graph import Candidates
from gsvln.navigator.model.packing import Packing, StepIndex
from gsvln.shared import geometry


@dataclass(frozen=True)
class Observation:
    """A batch with one row for each step of each episode. A row's local actions are STOP, then each candidate."""

    features: ViewpointFeatures
    options: Packing  # the layout of the local actions, one token for each
    action_views: Int[Tensor, " token"]  # index among the 36 views; for STOP, the view straight ahead
    action_offsets_m: Float[Tensor, "token 3"]  # in world axes; zero for STOP
    action_directions: Float[Tensor, "row action 3"]  # unit length; zero for STOP
    orientation: Float[Tensor, "row 2"]  # the heading, and the mirror sign: −1 under horizontal flip, otherwise 1
    feature_mask: Float[Tensor, "row width"]  # multipliers of feature dropout

    @staticmethod
    def from_candidates(
        features: ViewpointFeatures,
        candidates: Candidates,
        step_index: StepIndex,
        orientation: Float[Tensor, "row 2"],
        feature_mask: Float[Tensor, "row width"],
    ) -> "Observation":
        """Prepend STOP to each row's candidates, and pack these local actions.

        Args:
            features: The records of each row's viewpoint.
            candidates: The neighbours of that viewpoint.
            step_index: The episode and step of each row.
            orientation: The agent's heading and mirror sign.
            feature_mask: The multipliers of feature dropout.
        """
        actions = Packing(F.pad(candidates.valid, (1, 0), value=True), step_index)
        heading_indices = (orientation[:, :1] / geometry.VIEW_STEP).round().long() % geometry.HEADING_COUNT
        forward_views = geometry.HEADING_COUNT + heading_indices  # [row 1], at zero elevation
        views = actions.from_rows(torch.cat([forward_views, candidates.views], 1))
        offsets_m = F.pad(candidates.offsets_m, (0, 0, 1, 0))  # [row action 3]
        directions = F.normalize(offsets_m, dim=-1)
        packed_offsets_m = actions.from_rows(offsets_m)
        return Observation(features, actions, views, packed_offsets_m, directions, orientation, feature_mask)

    def gather_action_views(self, view_values: Float[Tensor, "row view dim"]) -> Float[Tensor, "token dim"]:
        """Select the entry of `view_values`, given for 36 views or 12 headings, in each local action's direction."""
        view_count = view_values.shape[1]
        flat_indices = self.options.rows * view_count + self.action_views % view_count
        return view_values.flatten(0, 1).index_select(0, flat_indices)
