"""Times the stages of map construction, on synthetic rooms with different numbers of objects.

If the pretrained weights are not on this machine, random weights are timed, and the total is labelled a projection.
"""

import importlib.util
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import torch

from benchmarks.gpu_check.machine import validate_device
from benchmarks.timing import Stopwatch, format_markdown_table
from gsvln.preprocess.builder import LazyModels, MapBuilder, ViewpointMap
from gsvln.preprocess.config import MapConfig
from gsvln.preprocess.models import PretrainedModel
from gsvln.preprocess.panorama import Panorama
from gsvln.preprocess.semantics.grouping.groups import describe_groups
from tests.helpers.synthetic import build_map_from_groups, make_box_room, make_cluttered_room

CONFIG = MapConfig()
MATTERPORT_VIEWPOINT_COUNT = 10_567
# The batch size and concurrency of a GPU worker in the maps job.
GPU_BATCH_SIZE = 4
CONCURRENT_CALL_COUNT = 4
MIN_PSNR_DB = 25
# Tolerances between the maps that a GPU and a CPU build from the same panorama.
MIN_VIEW_COSINE = 0.98
MAX_PSNR_DIFFERENCE_DB = 1


def time_reconstruction(device: torch.device) -> str:
    """Fit Gaussians to a synthetic room on `device`, check their quality, and return a table of the stages' times."""
    validate_device(device)
    face_size = CONFIG.fit.face_size
    panorama = make_box_room()[0].to(device)
    side_indices = make_box_room(face_size)[1].to(device)
    groups = describe_groups(side_indices, panorama.get_cube_cameras(face_size))
    view_features = torch.eye(36, device=device)
    side_features = view_features[:6]

    build_map_from_groups(panorama, groups, view_features, side_features, CONFIG)  # warm-up
    stopwatch = Stopwatch()
    viewpoint_map = build_map_from_groups(panorama, groups, view_features, side_features, CONFIG, stopwatch.time_stage)
    if _get_psnr_db(viewpoint_map) < MIN_PSNR_DB:
        raise ValueError(f"expected a PSNR of at least {MIN_PSNR_DB} dB, got {viewpoint_map.quality}.")

    depthless_panorama = replace(panorama, range_m=panorama.range_m * torch.nan)
    depthless_map = build_map_from_groups(depthless_panorama, groups, view_features, side_features, CONFIG)
    gaussian_count = len(depthless_map.gaussians.means_m)
    if gaussian_count:
        raise ValueError(f"expected no Gaussians from a panorama without depth, got {gaussian_count}.")

    return format_markdown_table({"Synthetic room": {**stopwatch.compute_stage_means(), **viewpoint_map.quality}})


def time_map_pipeline(device: torch.device) -> str:
    """Print the time per viewpoint of all stages on `device`, and return how its map compares with the CPU's.

    No batch is timed twice, so the cost of every new tensor shape is included.
    """
    validate_device(device)
    builder, is_pretrained = _create_builder(device)
    is_gpu = device.type == "cuda"
    batch_size = GPU_BATCH_SIZE if is_gpu else 1
    warmup_batch = _make_batch(0, batch_size)
    timed_batch = _make_batch(1, batch_size)

    builder.build_maps(warmup_batch)
    stopwatch = Stopwatch()
    maps = replace(builder, timer=stopwatch.time_stage).build_maps(timed_batch)
    results: dict[str, Any] = stopwatch.compute_stage_means(batch_size)
    viewpoint_seconds = stopwatch.total_seconds / batch_size
    results["Total, s"] = viewpoint_seconds
    if is_gpu:
        concurrent_maps, viewpoint_seconds = _time_concurrent_calls(builder, warmup_batch)
        maps += concurrent_maps
        results["With concurrent calls, s"] = viewpoint_seconds
        results["Peak GPU memory, GiB"] = torch.cuda.max_memory_allocated() / 2**30
    instance_counts = [len(viewpoint_map.tokens.instance_features) for viewpoint_map in maps]
    results["All 90 scans, h"] = viewpoint_seconds * MATTERPORT_VIEWPOINT_COUNT / 3600
    results["Instances"] = f"{min(instance_counts)} to {max(instance_counts)}"
    table = format_markdown_table({device.type: {**results, **maps[0].quality}})
    weights_note = "Pretrained weights" if is_pretrained else "RANDOM WEIGHTS, so the total is a projection"
    print(f"{weights_note}. Per viewpoint, excluding decoding and writing:\n\n{table}\n")

    if not (is_pretrained and is_gpu and importlib.util.find_spec("numba")):
        return "Not compared with the CPU's map: that needs a GPU, the pretrained weights and Numba."
    cpu_builder, _ = _create_builder(torch.device("cpu"))
    [cpu_map] = cpu_builder.build_maps(timed_batch[:1])
    return _compare_maps(maps[0], cpu_map)


def _get_psnr_db(viewpoint_map: ViewpointMap) -> float:
    psnr_db = viewpoint_map.quality["psnr"]
    if psnr_db is None:
        raise ValueError("expected a PSNR, but the map has no pixels with depth.")
    return psnr_db


def _make_batch(batch_index: int, batch_size: int) -> list[Panorama]:
    return [make_cluttered_room(batch_size * batch_index + index) for index in range(batch_size)]


def _time_concurrent_calls(builder: MapBuilder, warmup_batch: list[Panorama]) -> tuple[list[ViewpointMap], float]:
    """Build new batches concurrently, as a GPU worker does, and return the maps and the seconds per viewpoint."""
    batches = [_make_batch(2 + index, GPU_BATCH_SIZE) for index in range(2 * CONCURRENT_CALL_COUNT)]
    with ThreadPoolExecutor(1) as gpu_executor, ThreadPoolExecutor(CONCURRENT_CALL_COUNT) as call_executor:
        builder = replace(builder, gpu_executor=gpu_executor)
        builder.build_maps(warmup_batch)  # cuDNN caches its execution plans per thread.
        start_time = time.perf_counter()
        maps = [viewpoint_map for batch in call_executor.map(builder.build_maps, batches) for viewpoint_map in batch]
    return maps, (time.perf_counter() - start_time) / len(maps)


def _compare_maps(gpu_map: ViewpointMap, cpu_map: ViewpointMap) -> str:
    min_cosine = float((gpu_map.tokens.view_clip * cpu_map.tokens.view_clip).sum(1).min())
    psnr_difference_db = abs(_get_psnr_db(gpu_map) - _get_psnr_db(cpu_map))
    if min_cosine < MIN_VIEW_COSINE or psnr_difference_db > MAX_PSNR_DIFFERENCE_DB:
        raise ValueError(
            f"the devices disagree: minimum cosine of the view features {min_cosine}, "
            f"GPU quality {gpu_map.quality}, CPU quality {cpu_map.quality}."
        )
    return f"The CPU's map agrees: the minimum cosine of the view features is {min_cosine:.4f}."


def _create_builder(device: torch.device) -> tuple[MapBuilder, bool]:
    """Return a builder on `device`, and whether its models have pretrained weights."""
    from benchmarks.gpu_check import random_models  # `time_reconstruction` must run without transformers.

    segmenter = PretrainedModel(CONFIG.segment)
    encoder = PretrainedModel(CONFIG.clip)
    models = LazyModels(segmenter, encoder, device)
    is_pretrained = segmenter.is_available_locally() and encoder.is_available_locally()
    if not is_pretrained:
        models.segmenter = random_models.build_random_segmenter(CONFIG.segment, device)
        models.encoder = random_models.build_random_encoder(CONFIG.clip, device)
    return MapBuilder(models, CONFIG), is_pretrained
