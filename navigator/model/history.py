"""Encodings of the topological map's nodes relative to the trajectory so far."""

import torch
from jaxtyping import Float
from torch import Tensor, nn

from gsvln.navigator.batches import gather_rows
from gsvln.navigator.config import ModelConfig
from gsvln.navigator.environment.actions import get_action_step
from gsvln.navigator.environment.state import NavState
from gsvln.navigator.model.embeddings import POSITION_DIM, build_geometry_embedding

HISTORY_DIM = 9

History = Float[Tensor, "row slot 9"]


def encode_history(nav: NavState) -> History:
    """Encode, for each node of the topological map in `nav`, its distances, its detour cost and its visit history."""
    graph = nav.topological_map
    current_step = nav.steps[:, None]
    from_current_m = gather_rows(graph.distances_m, graph.current_slot)  # [row slot]
    from_start_m = graph.distances_m[:, 0]
    detour_m = gather_rows(from_start_m, graph.current_slot)[:, None] + from_current_m - from_start_m
    displacement_m = graph.positions_m.norm(dim=-1)  # the straight-line distance from the start
    displacement_gain_m = displacement_m - gather_rows(displacement_m, graph.current_slot)[:, None]
    steps_since_observed = current_step - get_action_step(graph.last_action_ids, nav.max_degree)
    columns = [
        compute_log_distances(from_current_m),
        compute_log_distances(from_start_m) - 2,
        compute_log_distances(detour_m),
        displacement_gain_m.clamp(-4, 4) / 2,
        graph.positions_m[..., 2].clamp(-4, 4) / 2,  # the height above the start
        graph.is_visited,
        graph.visit_steps == current_step,
        graph.is_visited & (graph.visit_steps == current_step - 1),
        steps_since_observed.log1p(),
    ]
    return torch.stack(columns, -1)


def compute_log_distances(distances_m: Float[Tensor, "*batch"]) -> Float[Tensor, "*batch"]:
    """Return log(1 + `distances_m`), with 0 for negative and non-finite values, such as those of empty slots."""
    return distances_m.nan_to_num(0, 0, 0).clamp(min=0).log1p()


def build_position_embedding(config: ModelConfig) -> nn.Module:
    """Build an MLP from a node's concatenated position and history encodings to `config.width`."""
    input_layer = build_geometry_embedding(POSITION_DIM + HISTORY_DIM, config)
    return nn.Sequential(input_layer, nn.GELU(), nn.Linear(config.width, config.width))
