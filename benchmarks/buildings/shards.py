"""Writes token-only shards: the caption benchmark's views and objects, with levels pooled from annotated boxes."""

import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from tqdm import tqdm

from benchmarks.buildings.annotations import Building, read_building
from benchmarks.buildings.perception import (
    Detection,
    NoiseModel,
    add_perception_noise,
    build_box_gaussians,
    shuffle_labels,
)
from benchmarks.captions.embeddings import TextEmbeddings
from benchmarks.captions.shards import PROXY_SETTING
from gsvln.preprocess.pooling import pool
from gsvln.shared.data import DataDirectory
from gsvln.shared.records import Objects, Semantics, Tokens
from gsvln.shared.store import TierData, write_shard
from gsvln.shared.store.directory import get_shard_path, open_shard


@dataclass(frozen=True)
class ShardVariant:
    """How a set of shards departs from exact boxes with captioned views."""

    noise_model: NoiseModel | None = None
    has_views: bool = True


SHARD_VARIANTS = {
    "map": ShardVariant(),
    "map-only": ShardVariant(has_views=False),
    "shuffled": ShardVariant(shuffle_labels),
    "noisy": ShardVariant(add_perception_noise),
}


def write_building_maps(
    data: DataDirectory, caption_maps_directory: Path, maps_directory: Path, variant_name: str
) -> None:
    """Write a shard for every scan that lacks one.

    Args:
        data: The graphs, REVERIE's boxes and buildings/.
        caption_maps_directory: The caption benchmark's shards.
        maps_directory: The output directory.
        variant_name: A key of `SHARD_VARIANTS`.
    """
    scans = [scan for scan in data.scan_ids if not get_shard_path(maps_directory, scan).exists()]
    if not scans:
        return
    variant = SHARD_VARIANTS[variant_name]
    buildings = [read_building(data, scan) for scan in scans]
    embeddings = TextEmbeddings.from_texts(labels=[label for building in buildings for label in building.labels])
    for building in tqdm(buildings, variant_name, unit="scan"):
        graph = building.graph
        with open_shard(caption_maps_directory, graph.scan) as shard:
            view_clip = shard.read_array(Tokens.tier, "view_clip") * variant.has_views
            objects = [shard.objects(viewpoint) for viewpoint in graph.viewpoints]
            object_tier = TierData(shard.read_settings(Objects.tier), objects)
            token_settings = shard.read_settings(Tokens.tier) | {PROXY_SETTING: f"captions and boxes: {variant_name}"}
        rng = np.random.default_rng(zlib.crc32(graph.scan.encode()))
        tokens = []
        for node in range(len(graph.viewpoints)):
            detections = _detect_objects(building, node)
            if variant.noise_model:
                detections = variant.noise_model(detections, building.labels, rng)
            gaussians, directions, solid_angles = build_box_gaussians(detections)
            features = embeddings.lookup_labels(detection.label for detection in detections)
            tokens.append(pool(gaussians, Semantics(view_clip[node], features, directions, solid_angles)))
        path = get_shard_path(maps_directory, graph.scan)
        write_shard(
            path, graph.scan, graph.viewpoints, graph.positions_m, TierData(token_settings, tokens), object_tier
        )


def _detect_objects(building: Building, node: int) -> list[Detection]:
    camera_m = building.graph.positions_m[node]
    return [
        Detection(building.labels[index], building.low_m[index] - camera_m, building.high_m[index] - camera_m)
        for index in building.find_visible_objects(node)
    ]
