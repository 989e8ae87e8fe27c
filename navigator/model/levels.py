"""Embeddings of the 2D panorama, of each map level (equations 9 to 11) and of REVERIE's objects.

A level is a module whose `reads` lists the record types that it needs, and whose `forward` returns one embedding for
each local action: STOP, then each candidate. A custom level may return them padded, as [row action width] or
[row 1 width], instead of packed.
"""

import inspect
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from einops import rearrange
from jaxtyping import Bool, Float
from torch import Tensor, nn

from gsvln.navigator.config import SURROUNDINGS, ModelConfig, is_import_path
from gsvln.navigator.data.custom_records import validate_record_types
from gsvln.navigator.data.feature_store import RecordType
from gsvln.navigator.environment.tasks import Task
from gsvln.navigator.model.attention import KeyValueCache, compute_padding_bias
from gsvln.navigator.model.embeddings import (
    POSITION_DIM,
    build_geometry_embedding,
    encode_geometry,
    encode_positions,
    feature_embedding,
)
from gsvln.navigator.model.layers import Intent, Packed
from gsvln.navigator.model.observation import Observation
from gsvln.navigator.model.packing import Packing
from gsvln.navigator.model.surroundings import SurroundingsEmbedding
from gsvln.navigator.model.zones import compute_heading_directions
from gsvln.navigator.plugins import construct_plugin, import_plugin, validate_signature
from gsvln.shared.errors import UserError
from gsvln.shared.records import Objects, tokens


class DirectionalAttention(nn.Module):
    """Attention from the intent to the items around the agent, biased toward each local action's direction."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.query = nn.Linear(2 * config.width, config.width)
        # The angular concentration of each head, from wide to narrow.
        self.focus = nn.Parameter(torch.linspace(1, 8, config.heads)[:, None, None])

    def forward(
        self,
        intent: Intent,
        items: Float[Tensor, "row item width"],
        directions: Float[Tensor, "#row item 3"],
        valid: Bool[Tensor, "row item"],
        obs: Observation,
    ) -> Packed:
        """Pool `items`, which lie in unit `directions`, for each local action. A row with none `valid` gives zeros."""
        cache = self._build_cache(items, directions, valid, obs)
        pooled = cache.compute_attention(self.query(intent)[:, None])  # [row action width]
        return obs.options.from_rows(pooled) * obs.options.each(valid.any(1, keepdim=True))

    def compute_weights(
        self,
        intent: Intent,
        items: Float[Tensor, "row item width"],
        directions: Float[Tensor, "#row item 3"],
        valid: Bool[Tensor, "row item"],
        obs: Observation,
    ) -> Float[Tensor, "row action item"]:
        """Return the attention weights that `forward` uses for the same arguments, averaged over heads."""
        cache = self._build_cache(items, directions, valid, obs)
        logits = cache.compute_logits(self.query(intent)[:, None])  # [row head action item]
        return logits.softmax(-1).mean(1) * valid[:, None]

    def _build_cache(
        self,
        items: Float[Tensor, "row item width"],
        directions: Float[Tensor, "#row item 3"],
        valid: Bool[Tensor, "row item"],
        obs: Observation,
    ) -> KeyValueCache:
        cache = KeyValueCache.from_projections(items, items, compute_padding_bias(valid), head_count=len(self.focus))
        cosines = (obs.action_directions @ directions.mT)[:, None]  # [row 1 action item]
        return replace(cache, bias=cache.bias + cosines * self.focus.to(cosines.dtype))


class PanoramaEmbedding(nn.Module):
    """The 2D features of the 36 views: 12 headings at 3 elevations."""

    reads = (tokens.Views2d,)
    heading_directions: Float[Tensor, "heading 3"]

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.register_buffer("heading_directions", compute_heading_directions(), persistent=False)
        self.features = feature_embedding(config)
        self.rows = nn.Linear(3 * config.width, config.width)  # Merges the 3 elevations of a heading.
        self.bearing = nn.Linear(POSITION_DIM, config.width)
        self.attention = DirectionalAttention(config)

    def forward(self, obs: Observation) -> tuple[Packed, Float[Tensor, "row heading width"]]:
        """Return the embedding of the view in each local action's direction, and that of each of the 12 headings."""
        views = self.features(obs.features[tokens.Views2d].view_clip) * obs.feature_mask[:, None]  # [row view width]
        stacked = rearrange(views, "row (elevation heading) width -> row heading (elevation width)", elevation=3)
        headings = self.rows(stacked)
        return obs.gather_action_views(views) + obs.gather_action_views(headings), headings

    def pool_headings(self, intent: Intent, headings: Float[Tensor, "row heading width"], obs: Observation) -> Packed:
        """Attend from `intent` to the `headings` that `forward` returned, for each local action."""
        directions = self.heading_directions.expand(len(intent), -1, -1)
        bearings = self.bearing(encode_positions(directions, obs.orientation[:, None]))  # [row heading width]
        valid = torch.ones_like(headings[..., 0], dtype=torch.bool)
        return self.attention(intent, headings + bearings, self.heading_directions, valid, obs)


class SceneLevel(nn.Module):
    """The scene level (equation 9): all Gaussians of the viewpoint, pooled."""

    reads = (tokens.SceneTokens,)

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.features = feature_embedding(config)
        self.geometry = build_geometry_embedding(2 * len(tokens.SCENE_GEOMETRY), config)

    def forward(self, intent: Intent, obs: Observation) -> Packed:
        """Embed the scene token of `obs`, and broadcast it to all local actions."""
        scene = obs.features[tokens.SceneTokens]
        features = self.features(scene.scene_features) * obs.feature_mask  # [row width]
        return obs.options.each(features + self.geometry(encode_geometry(scene.scene_geometry)))


class ViewLevel(nn.Module):
    """The view level (equation 10): the Gaussians in one direction, with its free space and floor height."""

    reads = (tokens.ViewTokens,)

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.features = feature_embedding(config)
        self.geometry = build_geometry_embedding(2 * len(tokens.VIEW_GEOMETRY), config)

    def forward(self, intent: Intent, obs: Observation) -> Packed:
        """Embed the view token of `obs` in each local action's direction."""
        views = obs.features[tokens.ViewTokens].map_arrays(obs.gather_action_views)
        features = self.features(views.view_features) * obs.options.each(obs.feature_mask)  # [token width]
        return features + self.geometry(encode_geometry(views.view_geometry))


class InstanceLevel(nn.Module):
    """The instance level (equation 11): the Gaussians pooled by instance, with its position and size."""

    reads = (tokens.InstanceTokens,)

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.features = feature_embedding(config)
        self.geometry = build_geometry_embedding(2 * (len(tokens.INSTANCE_GEOMETRY) + 1) + POSITION_DIM, config)
        self.attention = DirectionalAttention(config)

    def forward(self, intent: Intent, obs: Observation) -> Packed:
        """Attend from `intent` to the instances of `obs`, for each local action."""
        embeds, directions, valid = self._embed_instances(obs)
        return self.attention(intent, embeds, directions, valid, obs)

    def compute_weights(self, intent: Intent, obs: Observation) -> Float[Tensor, "row action instance"]:
        """Return the attention weights that `forward` uses for the same arguments, averaged over heads."""
        embeds, directions, valid = self._embed_instances(obs)
        return self.attention.compute_weights(intent, embeds, directions, valid, obs)

    def _embed_instances(
        self, obs: Observation
    ) -> tuple[Float[Tensor, "row instance width"], Float[Tensor, "row instance 3"], Bool[Tensor, "row instance"]]:
        """Return the embeddings, the unit directions and the validity mask of the instances."""
        padded = obs.features[tokens.InstanceTokens]
        valid = obs.features.valid[tokens.InstanceTokens]
        packing = Packing(valid, obs.options.step_index)
        instances = padded.map_arrays(packing.from_rows)
        angular_sizes = instances.instance_solid_angles.float().sqrt()
        sizes = encode_geometry(torch.column_stack([instances.instance_geometry.float(), angular_sizes]))
        positions = encode_positions(instances.instance_directions, packing.each(obs.orientation))
        features = self.features(instances.instance_features) * packing.each(obs.feature_mask)  # [token width]
        embeds = packing.to_rows(features + self.geometry(torch.cat([sizes, positions], -1)))
        return embeds, padded.instance_directions.float(), valid


class ObjectEmbedding(nn.Module):
    """REVERIE's annotated objects, among which the agent grounds its target."""

    reads = (Objects,)

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.features = feature_embedding(config)
        self.geometry = build_geometry_embedding(4 + POSITION_DIM, config)

    def forward(self, packing: Packing, obs: Observation) -> Packed:
        """Embed each object of `obs`, in the layout of `packing`."""
        objects = obs.features[Objects].map_arrays(packing.from_rows)
        sizes = encode_geometry(objects.sizes)
        positions = encode_positions(objects.directions, packing.each(obs.orientation))
        features = self.features(objects.features) * packing.each(obs.feature_mask)  # [token width]
        return features + self.geometry(torch.cat([sizes, positions], -1))


LEVEL_MODULES: dict[str, Any] = {"scene": SceneLevel, "view": ViewLevel, "instance": InstanceLevel}


def resolve_level_class(name: str) -> Any:
    """Return the module class of the level `name`, which is a built-in level or an import path."""
    if not is_import_path(name):
        return SurroundingsEmbedding if name == SURROUNDINGS else LEVEL_MODULES[name]
    level_class = import_plugin(name)
    if not (inspect.isclass(level_class) and issubclass(level_class, nn.Module)):
        raise UserError(f"the level {name} must be a subclass of torch.nn.Module, got {level_class!r}.")
    validate_signature(f"the level {name}", level_class.forward, ["self", "intent", "obs"])
    validate_record_types(f"`reads` of the level {name}", getattr(level_class, "reads", None))
    return level_class


def build_level(name: str, config: ModelConfig) -> nn.Module:
    """Build the level `name` from `config`."""
    level_class = resolve_level_class(name)
    if not is_import_path(name):
        return level_class(config)
    validate_signature(f"the level {name}", level_class.__init__, ["self", "config"])
    return construct_plugin(name, level_class, config)


def get_level_key(name: str) -> str:
    """Return the name of the level `name` in checkpoints, where a dot separates modules."""
    return name.replace(".", "/")


def pack_level_output(name: str, embeds: Any, obs: Observation) -> Packed:
    """Return the output `embeds` of the level `name` for `obs` in the packed layout, after checking its shape."""
    row_count, action_count = obs.options.valid.shape
    width = obs.feature_mask.shape[1]
    shape = tuple(embeds.shape) if isinstance(embeds, Tensor) else type(embeds).__name__
    if shape == (len(obs.options.rows), width):
        return embeds
    if shape not in ((row_count, action_count, width), (row_count, 1, width)):
        raise UserError(
            f"the level {name} must return a tensor of shape [row action width] = {(row_count, action_count, width)} "
            f"or [row 1 width], got {shape}."
        )
    return obs.options.from_rows(embeds.expand(-1, action_count, -1))


def list_required_records(levels: Sequence[str], task: Task) -> list[RecordType]:
    """List the record types that a policy with these `levels` reads at each viewpoint of `task`."""
    modules = [PanoramaEmbedding, *map(resolve_level_class, levels)]
    if task.has_objects:
        modules.append(ObjectEmbedding)
    return list(dict.fromkeys(record_type for module in modules for record_type in module.reads))
