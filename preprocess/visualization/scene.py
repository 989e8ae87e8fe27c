"""Gaussians in the world frame: those of one viewpoint, or of a whole scan without duplicates."""

from collections.abc import Callable, Sequence
from dataclasses import fields, replace

import numpy as np
from jaxtyping import Float, Int, Shaped
from scipy.spatial.transform import Rotation

from gsvln.shared.records import Gaussians, Tokens
from gsvln.shared.store import Shard

PATCH_SIZE_M = 0.2
PATCH_GRID_SHAPE = (1 << 16, 1 << 16, 1 << 16, 6)  # x, y, z and orientation. Coordinates wrap around.
MAX_COORDINATE_M = 1000  # Beyond this, the resolution of float32 is about 0.1 mm or worse.

GaussianReader = Callable[[Shard, str], Gaussians]


def compute_origin_m(positions_m: Float[np.ndarray, "viewpoint 3"]) -> Float[np.ndarray, "3"]:
    """Return the origin for drawing and exporting a scan whose viewpoints are at `positions_m`.

    It is the world origin, except along axes on which the scan is too far away for float32, as in survey coordinates.
    """
    median_m = np.median(positions_m, axis=0)
    return np.where(np.abs(median_m) > MAX_COORDINATE_M, median_m.round(), 0.0)


def read_world_gaussians(shard: Shard, viewpoint: str, read: GaussianReader = Shard.gaussians) -> Gaussians:
    """Read the Gaussians of `viewpoint` from `shard` with the function `read`.

    Returns:
        Gaussians relative to `compute_origin_m`, whose instance ids are rows of the whole scan's instance tokens.
    """
    return _transform_to_world(read(shard, viewpoint), shard, viewpoint)


def merge_viewpoints(shard: Shard, read: GaussianReader = Shard.gaussians) -> Gaussians:
    """Return the Gaussians of all viewpoints of `shard`, as `read_world_gaussians` does, without duplicate surfaces.

    Neighbouring viewpoints see the same surfaces, so a surface patch keeps only its nearest viewpoint's Gaussians.
    """
    # The lists have an entry per viewpoint.
    world_gaussians = []
    patch_keys = []  # (patch,)
    patch_ranges_m = []  # (patch,)
    patch_indices = []  # (gaussian,)
    for viewpoint, position_m in zip(shard.viewpoints, shard.positions_m, strict=True):
        gaussians = read(shard, viewpoint)
        keys, first_rows, indices = np.unique(
            _compute_patch_keys(gaussians, position_m), return_index=True, return_inverse=True
        )
        world_gaussians.append(_transform_to_world(gaussians, shard, viewpoint))
        patch_keys.append(keys)
        patch_ranges_m.append(np.linalg.norm(gaussians.means_m[first_rows], axis=1))
        patch_indices.append(indices.astype(np.int32))

    range_order = np.concatenate(patch_ranges_m).argsort(kind="stable")
    _, first_occurrences = np.unique(np.concatenate(patch_keys)[range_order], return_index=True)
    is_nearest = np.zeros(len(range_order), bool)
    is_nearest[range_order[first_occurrences]] = True
    boundaries = np.cumsum([len(keys) for keys in patch_keys])[:-1]
    for node, patch_mask in enumerate(np.split(is_nearest, boundaries)):  # In place, to bound the peak memory.
        world_gaussians[node] = select_gaussians(world_gaussians[node], patch_mask[patch_indices[node]])
    return concatenate_gaussians(world_gaussians)


def concatenate_gaussians(parts: Sequence[Gaussians]) -> Gaussians:
    """Concatenate the rows of `parts`."""
    return Gaussians(*(np.concatenate([getattr(part, field.name) for part in parts]) for field in fields(Gaussians)))


def select_gaussians(gaussians: Gaussians, rows: Shaped[np.ndarray, " row"]) -> Gaussians:
    """Return the `rows` of `gaussians`, given as indices or as a boolean mask."""
    indices = np.flatnonzero(rows) if rows.dtype == bool else rows
    return gaussians.map_arrays(lambda array: array.take(indices, 0))


def downsample_gaussians(gaussians: Gaussians, max_count: int) -> Gaussians:
    """Return a random subset of at most `max_count` of `gaussians`, enlarged to cover the same area."""
    count = len(gaussians.means_m)
    if count <= max_count:
        return gaussians
    subset = select_gaussians(gaussians, np.random.default_rng(0).permutation(count)[:max_count])
    return replace(subset, scales_m=subset.scales_m * (count / max_count) ** 0.5)


def compute_axes(gaussians: Gaussians) -> Float[np.ndarray, "gaussian 3 3"]:
    """Return the rotation matrices of `gaussians`, whose columns are their principal axes."""
    return Rotation.from_quat(gaussians.rotations, scalar_first=True).as_matrix()


def _transform_to_world(gaussians: Gaussians, shard: Shard, viewpoint: str) -> Gaussians:
    node = shard.get_row_index(viewpoint)
    translation_m = shard.positions_m[node] - compute_origin_m(shard.positions_m)
    return replace(
        gaussians,
        means_m=(gaussians.means_m + translation_m).astype(np.float32),
        instance_ids=gaussians.instance_ids + shard.read_array(Tokens.tier, "offsets", node),
    )


def _compute_patch_keys(gaussians: Gaussians, position_m: Float[np.ndarray, "3"]) -> Int[np.ndarray, " gaussian"]:
    """Key every Gaussian by its voxel and by one of six orientations, which separates the two sides of a wall."""
    rows = np.arange(len(gaussians.means_m))
    normals = compute_axes(gaussians)[rows, :, gaussians.scales_m.argmin(1)]  # (gaussian, 3)
    dominant_axes = np.abs(normals).argmax(1)
    orientations = 2 * dominant_axes + (gaussians.means_m[rows, dominant_axes] > 0)
    coordinates = np.floor((gaussians.means_m + position_m) / PATCH_SIZE_M).astype(np.int64)
    return np.ravel_multi_index((*coordinates.T, orientations), PATCH_GRID_SHAPE, mode="wrap")
