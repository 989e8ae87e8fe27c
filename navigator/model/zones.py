"""Soft spatial zones in the frame of each local action: near its endpoint, on its path, to a side, ahead or behind.

A zone gives each heading or instance a weight in [0, 1]. STOP is a move of zero length along the agent's heading.
"""

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from gsvln.navigator.model.observation import Observation
from gsvln.shared import geometry
from gsvln.shared.records import tokens

HEADING_ZONE_COUNT = 6
INSTANCE_ZONE_COUNT = 10
DEFAULT_RANGE_M = 4.0  # assumed for an instance without depth
WIDTH_COLUMN = tokens.INSTANCE_GEOMETRY.index("width_m")

InstanceZones = Float[Tensor, "token zone instance"]


def compute_heading_directions() -> Float[Tensor, "heading 3"]:
    """Return the optical axes of the 12 views at zero elevation, in world axes."""
    return torch.tensor(geometry.WORLD_FROM_VIEWS[12:24, :, 2]).float()


def compute_heading_zones(
    obs: Observation, directions: Float[Tensor, "heading 3"]
) -> Float[Tensor, "token zone heading"]:
    """Weight the headings in `directions` for each local action of `obs`. Each zone's weights sum to 1.

    The zones are a narrow cone ahead, wide cones ahead, right, left and behind, and all directions.
    """
    forward, right = _transform_to_action_frame(obs, directions[:, 0], directions[:, 1])
    narrow_cone = _compute_cone_weights(forward, 12)
    wide_cones = [_compute_cone_weights(cosine, 3) for cosine in (forward, right, -right, -forward)]
    zones = torch.stack([narrow_cone, *wide_cones, torch.ones_like(forward)], 1)
    return F.normalize(zones, p=1, dim=-1)


def compute_instance_zones(obs: Observation) -> InstanceZones:
    """Stack the zones of `compute_named_zones` for `obs`, with zero weight for padding instances."""
    valid = obs.options.each(obs.features.valid[tokens.InstanceTokens])  # [token instance]
    return torch.stack(list(compute_named_zones(obs).values()), 1) * valid[:, None]


def compute_named_zones(obs: Observation) -> dict[str, Float[Tensor, "token instance"]]:
    """Weight the instances of `obs` in each zone of each local action. Checkpoints depend on the zones' order."""
    actions = obs.options
    instances = obs.features[tokens.InstanceTokens]
    centres = instances.instance_centres_m.float()  # [row instance 3]. All lengths here are in metres.
    centres = centres.where(centres.isfinite(), DEFAULT_RANGE_M * instances.instance_directions.float())
    x, y, z = (actions.each(coordinate) for coordinate in centres.movedim(-1, 0).contiguous())  # [token instance]
    radius = actions.each(0.3 * instances.instance_geometry[..., WIDTH_COLUMN].float().nan_to_num().clamp(max=3))
    forward, right = _transform_to_action_frame(obs, x, y)
    move_length = obs.action_offsets_m[:, :2].norm(dim=1, keepdim=True)  # [token 1]
    move_height = obs.action_offsets_m[:, 2:]

    endpoint_distance = torch.hypot(forward - move_length, right)
    surface_distance = (endpoint_distance - radius).clamp(min=0)  # from the endpoint
    path_distance = torch.hypot(forward - forward.clamp(min=0).minimum(move_length), right)
    lookahead_distance = torch.hypot(forward - move_length - 2, right)  # from 2 m past the endpoint
    cosine = forward / torch.hypot(x, y).clamp(min=0.1)
    same_floor = _compute_falloff(z - move_height + 0.5, 2.2)  # Most instances are below the camera.
    along_path = _compute_falloff(forward - 0.75 * move_length, 1 + 0.5 * move_length)
    beside_path = same_floor * along_path * _compute_falloff(right, 2.5)
    on_right = (3 * right).sigmoid()
    return {
        "at_endpoint": same_floor * _compute_falloff(endpoint_distance, 0.7),
        "beside_endpoint": same_floor * _compute_falloff(surface_distance, 1.2),
        "near_endpoint": same_floor * _compute_falloff(surface_distance, 2.5),
        "on_path": same_floor * _compute_falloff(path_distance, 0.6),  # such as a doorway
        "beyond_endpoint": same_floor * _compute_falloff(lookahead_distance, 1.8),
        "straight_ahead": _compute_cone_weights(cosine, 8),
        "right_of_path": beside_path * on_right,
        "left_of_path": beside_path * (1 - on_right),
        "behind": same_floor * _compute_falloff(surface_distance, 3.0) * _compute_cone_weights(-cosine, 2),
        "anywhere": torch.full_like(forward, 0.3),
    }


def _transform_to_action_frame(
    obs: Observation, x: Float[Tensor, "*#token item"], y: Float[Tensor, "*#token item"]
) -> tuple[Float[Tensor, "token item"], Float[Tensor, "token item"]]:
    """Rotate the world offsets `x` and `y` to forward and rightward offsets along each local action."""
    agent_heading, mirror_sign = obs.options.each(obs.orientation).T[..., None]  # [token 1]
    east, north, _ = obs.action_offsets_m.T[..., None]
    heading = torch.atan2(east, north).where(obs.options.columns[:, None] > 0, agent_heading)
    sine = heading.sin()
    cosine = heading.cos()
    return x * sine + y * cosine, (x * cosine - y * sine) * mirror_sign


def _compute_falloff(
    distance_m: Float[Tensor, "*batch"], radius_m: Float[Tensor, "*#batch"] | float
) -> Float[Tensor, "*batch"]:
    """Return 1 / (1 + (distance / radius)⁴), a soft indicator of |distance| < radius."""
    return (distance_m / radius_m).square_().square_().add_(1).reciprocal_()


def _compute_cone_weights(cosine: Float[Tensor, "*batch"], concentration: float) -> Float[Tensor, "*batch"]:
    """Return the von Mises kernel exp(concentration · (cosine − 1))."""
    return (concentration * (cosine - 1)).exp_()
