"""Weights a viewpoint's stored Gaussians by solid angle. Every map level pools with these weights."""

import numpy as np
import torch
from jaxtyping import Bool, Float

from gsvln.shared import geometry
from gsvln.shared.records import Gaussians, Semantics
from gsvln.shared.records.weighted import WeightedGaussians
from gsvln.shared.rotations import to_rotation_matrices

MIN_HORIZONTAL_NORMAL_Z = 0.8  # minimum |z| of the normal of a floor or a ceiling
MIN_ISOTROPIC_RATIO = 0.4  # of a Gaussian's smallest scale to its median scale, above which it has no clear normal


def compute_pooling_weights(gaussians: Gaussians, semantics: Semantics) -> WeightedGaussians:
    """Weight `gaussians` by the solid angle that they subtend at the viewpoint.

    Gaussians overlap, so the total weight of an instance is capped at the solid angle of its mask in `semantics`.
    """
    instance_ids = gaussians.instance_ids
    mask_solid_angles = semantics.solid_angles  # (instance,)
    axes = to_rotation_matrices(torch.from_numpy(gaussians.rotations)).numpy()
    weights = _compute_solid_angles(gaussians, axes)  # (gaussian,)
    instance_totals = np.bincount(instance_ids, weights, len(mask_solid_angles))
    weights *= np.minimum(mask_solid_angles / np.maximum(instance_totals, 1e-12), 1)[instance_ids]
    instance_weights = np.minimum(instance_totals, mask_solid_angles)
    return WeightedGaussians(gaussians, semantics, weights, instance_weights, _is_horizontal(gaussians, axes))


def _compute_solid_angles(
    gaussians: Gaussians, axes: Float[np.ndarray, "gaussian 3 3"]
) -> Float[np.ndarray, " gaussian"]:
    """Integrate the opacity of every Gaussian over the sphere of directions, in steradians."""
    scales_m = gaussians.scales_m
    ranges_m = np.linalg.norm(gaussians.means_m, axis=1)
    directions = geometry.normalize_vectors(gaussians.means_m)
    local_directions = np.einsum("gi,gij->gj", directions, axes)  # in the Gaussian's axes
    # The product of the two semi-axes of the ellipsoid's silhouette along that direction.
    silhouettes_m2 = np.linalg.norm(local_directions * np.roll(scales_m, 1, 1) * np.roll(scales_m, 2, 1), axis=1)
    return 2 * np.pi * gaussians.opacities * silhouettes_m2.astype(np.float64) / np.maximum(ranges_m, 1e-3) ** 2


def _is_horizontal(gaussians: Gaussians, axes: Float[np.ndarray, "gaussian 3 3"]) -> Bool[np.ndarray, " gaussian"]:
    """Return which Gaussians may be floor or ceiling. An isotropic Gaussian has no normal that excludes it."""
    scales_m = gaussians.scales_m
    normal_z = axes[np.arange(len(axes)), 2, scales_m.argmin(1)]
    is_isotropic = scales_m.min(1) > MIN_ISOTROPIC_RATIO * np.median(scales_m, axis=1)
    return (np.abs(normal_z) > MIN_HORIZONTAL_NORMAL_Z) | is_isotropic
