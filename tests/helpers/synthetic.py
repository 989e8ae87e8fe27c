"""Synthetic inputs that need no files: random records of realistic sizes, and panoramas of a box-shaped room."""

from contextlib import nullcontext
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

from gsvln.preprocess.builder import Timer, ViewpointMap, reconstruct_gaussians
from gsvln.preprocess.cameras import make_cube_cameras
from gsvln.preprocess.config import GroupConfig, MapConfig
from gsvln.preprocess.panorama import Panorama
from gsvln.preprocess.semantics.grouping.groups import Groups
from gsvln.shared import records
from gsvln.shared.data import DataDirectory
from gsvln.shared.geometry import VIEW_COUNT, compute_view_rotation, normalize_vectors
from gsvln.shared.store import TierData, write_shard
from gsvln.shared.store.directory import get_shard_path


def make_random_tokens(rng: np.random.Generator, instance_count: int, feature_dim: int = 512) -> records.Tokens:
    """Sample tokens with `instance_count` instances, unit features of size `feature_dim`, and 10% NaN geometry."""

    def sample_unit_vectors(*shape: int) -> np.ndarray:
        return normalize_vectors(rng.standard_normal(shape, dtype=np.float32))

    def sample_geometry(*shape: int) -> np.ndarray:
        return np.where(rng.random(shape) < 0.1, np.nan, rng.random(shape))

    return records.Tokens(
        scene_features=sample_unit_vectors(feature_dim),
        scene_geometry=sample_geometry(len(records.SCENE_GEOMETRY)),
        view_clip=sample_unit_vectors(VIEW_COUNT, feature_dim),
        view_features=sample_unit_vectors(VIEW_COUNT, feature_dim),
        view_geometry=sample_geometry(VIEW_COUNT, len(records.VIEW_GEOMETRY)),
        instance_features=sample_unit_vectors(instance_count, feature_dim),
        instance_directions=sample_unit_vectors(instance_count, 3),
        instance_solid_angles=rng.random(instance_count),
        instance_centres_m=2 * sample_unit_vectors(instance_count, 3),
        instance_geometry=sample_geometry(instance_count, len(records.INSTANCE_GEOMETRY)),
    )


def write_random_maps(data: DataDirectory, maps_directory: Path) -> Path:
    """Write a token-only shard for every scan of `data` that lacks one, and return `maps_directory`.

    Every viewpoint has the default preset's maximum number of instances, which takes 2.2 GB for 90 scans.
    """
    rng = np.random.default_rng(0)
    token_samples = [make_random_tokens(rng, GroupConfig().max_instances) for _ in range(64)]
    for graph in map(data.graph, data.scan_ids):
        path = get_shard_path(maps_directory, graph.scan)
        if not path.exists():
            tokens = [token_samples[index] for index in rng.integers(len(token_samples), size=len(graph.viewpoints))]
            write_shard(path, graph.scan, graph.viewpoints, graph.positions_m, TierData({"source": "noise"}, tokens))
    return maps_directory


def build_map_from_groups(
    panorama: Panorama,
    groups: Groups,
    view_features: torch.Tensor,
    instance_features: torch.Tensor,
    config: MapConfig,
    timer: Timer = nullcontext,
) -> ViewpointMap:
    """Build the map of `panorama` from precomputed `groups` and features, without a segmenter or an encoder."""
    labels = records.GroupLabels(groups.labels.numpy(force=True))
    tensors = [view_features, instance_features, groups.directions, groups.solid_angles]
    semantics = records.Semantics(*(tensor.numpy(force=True) for tensor in tensors))
    reconstruction = reconstruct_gaussians(panorama, labels, semantics.features, config, timer)
    with timer("pool"):
        return ViewpointMap.from_stage_outputs(labels, semantics, reconstruction)


def make_box_room(size: int = 512, heading: float = 0.4) -> tuple[Panorama, torch.Tensor]:
    """Render a textured room from (−2, −3, −1.4) to (4, 2.5, 1.2) m, on cube faces of `size` pixels at `heading`.

    Returns:
        The panorama, and per pixel the index of the visible side: −x, −y, −z, +x, +y, +z.
    """
    rotation = compute_view_rotation(heading, 0.0)
    rays = F.normalize(make_cube_cameras(rotation, size, torch.device("cpu")).compute_rays(), dim=-1)
    plane_ranges_m = torch.cat([torch.tensor([-2, -3, -1.4]) / rays, torch.tensor([4, 2.5, 1.2]) / rays], -1)
    range_m, side_indices = plane_ranges_m.where(plane_ranges_m > 0, torch.inf).min(-1)
    points_m = rays * range_m[..., None]
    side_colours = torch.tensor([[7, 2, 2], [2, 6, 2], [4, 3, 2], [2, 3, 7], [7, 7, 2], [8, 8, 8]]) / 10
    texture = 0.1 * (points_m * 4).sin().sum(-1, keepdim=True).sign()
    colour = side_colours[side_indices] + texture
    return Panorama((255 * colour).byte(), range_m, rotation), side_indices


def make_cluttered_room(seed: int) -> Panorama:
    """Render the box room with 20 to 120 coloured discs, sampled with `seed`. The first disc is a depth hole."""
    rng = np.random.default_rng(seed)
    room, _ = make_box_room(heading=rng.uniform(0, 2 * np.pi))
    rays = F.normalize(room.get_cube_cameras(room.colour.shape[1]).compute_rays(), dim=-1)
    disc_count = rng.integers(20, 121)
    directions = normalize_vectors(rng.normal(size=(disc_count, 3)) * [1, 1, 0.4])
    for disc_index, direction in enumerate(directions):
        is_in_disc = rays @ torch.from_numpy(direction).float() > np.cos(rng.uniform(0.03, 0.2))
        room.colour[is_in_disc] = torch.from_numpy(rng.integers(256, size=3, dtype=np.uint8))
        room.range_m[is_in_disc] = rng.uniform(0.8, 1.4) if disc_index else torch.nan
    return room
