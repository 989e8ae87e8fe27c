"""Conversion of navigation states to the built-in policy's packed observation and to indices into its state."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from gsvln.navigator.batches import concatenate_rows
from gsvln.navigator.data.feature_store import ViewpointFeatures
from gsvln.navigator.environment.actions import STOP, compute_action_id
from gsvln.navigator.environment.state import NavState
from gsvln.navigator.model.observation import Observation
from gsvln.navigator.model.packing import Packing, StepIndex
from gsvln.navigator.model.state import PolicyState


def concatenate_steps(steps: Sequence[NavState]) -> NavState:
    """Concatenate the rows of consecutive `steps`, padding their topological maps to the same slot count."""
    slot_count = max(nav.topological_map.nodes.shape[1] for nav in steps)
    padded_steps = [replace(nav, topological_map=nav.topological_map.resize_slots(slot_count)) for nav in steps]
    return concatenate_rows(padded_steps)


def build_observation(state: PolicyState, nav: NavState, features: ViewpointFeatures) -> Observation:
    """Pack the local actions of `nav`, with their `features` and the flip and feature dropout in `state`."""
    step_index = StepIndex(
        nav.episodes, nav.steps - nav.step_range.start, len(state.hidden_states), len(nav.step_range)
    )
    orientation = torch.stack([nav.topological_map.heading, state.mirror_sign[nav.episodes]], -1)
    return Observation.from_candidates(
        features, nav.candidates, step_index, orientation, state.feature_mask[nav.episodes]
    )


def compute_action_indices(nav: NavState, actions: Packing) -> tuple[Int[Tensor, " token"], Int[Tensor, " token"]]:
    """Return the episode and the id of each local action, which index the tables of `PolicyState`."""
    return actions.episodes, compute_action_id(actions.each(nav.steps), actions.columns, nav.max_degree)


def select_node_actions(nav: NavState, use_stop: Bool[Tensor, "row slot"]) -> Int[Tensor, "row slot"]:
    """Represent each node by the STOP of its latest visit where `use_stop`, or else by the latest action toward it."""
    stop_ids = compute_action_id(nav.topological_map.visit_steps.clamp(min=0), STOP, nav.max_degree)
    return stop_ids.where(use_stop, nav.topological_map.last_action_ids)
