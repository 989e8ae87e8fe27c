"""Tokens, the navigator's input. A map level is a record that defines its pooling from the stored Gaussians."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Generic

import numpy as np
from jaxtyping import Float, Int

from gsvln.shared import geometry
from gsvln.shared.records.base import OFFSETS, Array, Record, stored
from gsvln.shared.records.weighted import (
    WeightedGaussians,
    compute_quantiles,
    compute_weighted_means,
    estimate_floor_heights,
)

# The columns of the geometry arrays. A value is NaN if no depth pixel measured it.
# `measured_share` is the fraction of the solid angle that Gaussians cover.
SCENE_GEOMETRY = ("floor_m", "ceiling_m", "range_m", "measured_share", "red", "green", "blue")
VIEW_GEOMETRY = (
    "range_m",
    "measured_share",
    "red",
    "green",
    "blue",
    "free_space_m",
    "floor_rise_near_m",
    "floor_rise_middle_m",
    "floor_rise_far_m",
)
INSTANCE_GEOMETRY = ("range_m", "above_floor_m", "width_m", "height_m", "red", "green", "blue")

FLOOR_RINGS_M = (0.5, 1.5, 2.5, 4.0)  # boundaries of the near, middle and far rings
MIN_OBSTACLE_HEIGHT_M = 0.5
MAX_OBSTACLE_HEIGHT_M = 1.7
FREE_SPACE_QUANTILE = 0.1  # of the distances to obstacles
VIEW_SOLID_ANGLE = np.pi / 3  # approximately, for a square field of view of 60°


@dataclass(frozen=True)
class LevelTokens(Record, ABC, Generic[Array]):
    """The base class of a map level's tokens."""

    tier = "tokens"

    @staticmethod
    @abstractmethod
    def pool(scene: WeightedGaussians) -> "LevelTokens[np.ndarray]":
        """Pool `scene`, the weighted Gaussians of one viewpoint, into this level's tokens."""


@dataclass(frozen=True)
class Views2d(LevelTokens[Array]):
    """The image encoder's features of the 36 views. Every navigator reads them, and they do not depend on the map."""

    view_clip: Float[Array, "36 feature_dim"] = stored("f2", embedding=True)

    @staticmethod
    def pool(scene: WeightedGaussians) -> "Views2d[np.ndarray]":
        """Return the 2D view features of `scene` unchanged."""
        return Views2d(scene.semantics.view_clip)


@dataclass(frozen=True)
class SceneTokens(LevelTokens[Array]):
    """The scene level: one token per viewpoint (equation 9)."""

    scene_features: Float[Array, " feature_dim"] = stored("f2", embedding=True)
    scene_geometry: Float[Array, " column"] = stored("f2")  # SCENE_GEOMETRY

    @staticmethod
    def pool(scene: WeightedGaussians) -> "SceneTokens[np.ndarray]":
        """Pool all Gaussians of `scene` into one token."""
        weights = scene.weights
        heights_m = scene.gaussians.means_m[:, 2]
        is_ceiling = scene.is_horizontal & (heights_m > 0)
        single_bin = np.zeros(is_ceiling.sum(), int)
        [ceiling_m] = compute_quantiles(heights_m[is_ceiling], weights[is_ceiling], single_bin, 1, 0.5)
        [[range_m, *colour]] = compute_weighted_means(weights[None] @ scene.appearance, weights.sum(keepdims=True))
        measured_fraction = weights.sum() / (4 * np.pi)
        return SceneTokens(
            scene_features=_pool_features(scene.view_instance_weights.sum(0), scene.semantics.features),
            scene_geometry=np.array([scene.floor_m, ceiling_m, range_m, measured_fraction, *colour]),
        )


@dataclass(frozen=True)
class ViewTokens(LevelTokens[Array]):
    """The view level: one token per standard view (equation 10)."""

    view_features: Float[Array, "36 feature_dim"] = stored("f2", embedding=True)
    view_geometry: Float[Array, "36 column"] = stored("f2")  # VIEW_GEOMETRY

    @staticmethod
    def pool(scene: WeightedGaussians) -> "ViewTokens[np.ndarray]":
        """Pool the Gaussians of `scene` by view."""
        solid_angles = scene.view_weights.sum(1)  # (36,)
        appearance = compute_weighted_means(scene.view_weights @ scene.appearance, solid_angles)  # (36, 4)
        measured_fractions = np.minimum(solid_angles / VIEW_SOLID_ANGLE, 1)
        traversability = np.tile(_compute_traversability(scene), (3, 1))  # (36, 4), equal for the three elevations
        return ViewTokens(
            view_features=_pool_features(scene.view_instance_weights, scene.semantics.features),
            view_geometry=np.column_stack([appearance[:, 0], measured_fractions, appearance[:, 1:], traversability]),
        )


@dataclass(frozen=True)
class InstanceTokens(LevelTokens[Array]):
    """The instance level: one token per object or structural surface (equation 11)."""

    instance_features: Float[Array, "instance feature_dim"] = stored("f2", offsets=OFFSETS, embedding=True)
    instance_directions: Float[Array, "instance 3"] = stored("f2", offsets=OFFSETS)  # defined even without depth
    instance_solid_angles: Float[Array, " instance"] = stored("f2", offsets=OFFSETS)
    instance_centres_m: Float[Array, "instance 3"] = stored("f2", offsets=OFFSETS)  # on its surface, or NaN
    instance_geometry: Float[Array, "instance column"] = stored("f2", offsets=OFFSETS)  # INSTANCE_GEOMETRY

    @staticmethod
    def pool(scene: WeightedGaussians) -> "InstanceTokens[np.ndarray]":
        """Pool the Gaussians of `scene` by instance."""
        means_m = scene.gaussians.means_m
        instance_ids = scene.gaussians.instance_ids
        semantics = scene.semantics
        moments = np.column_stack([means_m, means_m**2, scene.gaussians.colours])  # (gaussian, 9)
        weighted_moments = moments * scene.weights[:, None]
        instance_count = len(semantics.features)
        sums = np.column_stack([np.bincount(instance_ids, column, instance_count) for column in weighted_moments.T])
        centroids_m, mean_squares_m2, colours = np.hsplit(compute_weighted_means(sums, scene.instance_weights), 3)

        variances_m2 = np.maximum(mean_squares_m2 - centroids_m**2, 0)  # (instance, 3)
        horizontal_variances_m2 = variances_m2[:, :2].sum(1)
        # A uniform distribution over an extent w has the variance w² / 12.
        extents_m = np.sqrt(12 * np.column_stack([horizontal_variances_m2, variances_m2[:, 2]]))  # (instance, 2)
        centres_m = _find_nearest_means(means_m, instance_ids, centroids_m)
        ranges_m = np.linalg.norm(centres_m, axis=1)
        above_floor_m = centres_m[:, 2] - scene.floor_m
        return InstanceTokens(
            instance_features=semantics.features,
            instance_directions=semantics.directions,
            instance_solid_angles=semantics.solid_angles,
            instance_centres_m=centres_m,
            instance_geometry=np.column_stack([ranges_m, above_floor_m, extents_m, colours]),
        )


LEVELS: dict[str, type[LevelTokens]] = {"scene": SceneTokens, "view": ViewTokens, "instance": InstanceTokens}
"""The stored levels, by their names in `--model.levels`."""


@dataclass(frozen=True)
class Tokens(InstanceTokens, ViewTokens, Views2d, SceneTokens):
    """The fields of every level. Features have unit length."""

    @staticmethod
    def pool(scene: WeightedGaussians) -> "Tokens":
        """Pool `scene` into the tokens of every level."""
        levels = [Views2d.pool(scene), *(level.pool(scene) for level in LEVELS.values())]
        return Tokens(**{name: array for level in levels for name, array in vars(level).items()})

    @staticmethod
    def from_view_features(view_clip: Float[np.ndarray, "36 feature_dim"]) -> "Tokens":
        """Build tokens without a map from `view_clip`: zero-width level features, NaN geometry and no instances."""
        return Tokens(
            view_clip=view_clip,
            scene_features=np.zeros(0),
            scene_geometry=np.full(len(SCENE_GEOMETRY), np.nan),
            view_features=np.zeros((geometry.VIEW_COUNT, 0)),
            view_geometry=np.full((geometry.VIEW_COUNT, len(VIEW_GEOMETRY)), np.nan),
            instance_features=np.zeros((0, 0)),
            instance_directions=np.zeros((0, 3)),
            instance_solid_angles=np.zeros(0),
            instance_centres_m=np.zeros((0, 3)),
            instance_geometry=np.zeros((0, len(INSTANCE_GEOMETRY))),
        )


def _pool_features(
    solid_angles: Float[np.ndarray, "*batch instance"], features: Float[np.ndarray, "instance feature_dim"]
) -> Float[np.ndarray, "*batch feature_dim"]:
    """Sum the instances' `features`, weighted by the square root of their `solid_angles`, and normalize.

    The square root stops walls, floor and ceiling from dominating the objects that instructions mention.
    """
    return geometry.normalize_vectors(np.sqrt(solid_angles) @ features)


def _compute_traversability(scene: WeightedGaussians) -> Float[np.ndarray, "12 4"]:
    """Compute, per heading, the horizontal distance to an obstacle and the floor's rise in the three rings."""
    means_m = scene.gaussians.means_m
    weights = scene.weights
    heading_count = geometry.HEADING_COUNT
    heading_indices = geometry.find_nearest_view(geometry.compute_heading(means_m), 0) % heading_count
    distances_m = np.hypot(means_m[:, 0], means_m[:, 1])
    heights_m = means_m[:, 2] - scene.floor_m

    is_obstacle = (heights_m > MIN_OBSTACLE_HEIGHT_M) & (heights_m < MAX_OBSTACLE_HEIGHT_M)
    free_space_m = compute_quantiles(
        distances_m[is_obstacle], weights[is_obstacle], heading_indices[is_obstacle], heading_count, FREE_SPACE_QUANTILE
    )

    ring_count = len(FLOOR_RINGS_M) - 1
    ring_indices = np.digitize(distances_m, FLOOR_RINGS_M) - 1
    is_floor = scene.is_floor_candidate & (ring_indices >= 0) & (ring_indices < ring_count)
    bin_indices = (heading_indices * ring_count + ring_indices)[is_floor]
    rises_m = estimate_floor_heights(heights_m[is_floor], weights[is_floor], bin_indices, heading_count * ring_count)
    return np.column_stack([free_space_m, rises_m.reshape(-1, ring_count)])


def _find_nearest_means(
    means_m: Float[np.ndarray, "gaussian 3"],
    instance_ids: Int[np.ndarray, " gaussian"],
    centroids_m: Float[np.ndarray, "instance 3"],
) -> Float[np.ndarray, "instance 3"]:
    """Return, per instance, the mean of its Gaussian nearest to its centroid, or NaN if it has no Gaussians.

    The centroid of a concave object, such as an L-shaped sofa, is not on its surface.
    """
    distances_m = np.linalg.norm(means_m - centroids_m[instance_ids], axis=1)
    order = np.lexsort([distances_m, instance_ids])
    nonempty_ids, first_indices = np.unique(instance_ids[order], return_index=True)
    centres_m = np.full(centroids_m.shape, np.nan)
    centres_m[nonempty_ids] = means_m[order[first_indices]]
    return centres_m
