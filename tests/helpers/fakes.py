"""Small configs and fakes that replace expensive inputs in tests."""

import json
import os
import shutil
import time
from dataclasses import replace

import numpy as np
import torch
from safetensors.torch import save_file
from torch.utils._python_dispatch import TorchDispatchMode

from gsvln.preprocess.cache_plan.tasks import TaskResult
from gsvln.preprocess.config import PRESETS, FitConfig
from gsvln.preprocess.objects import locate_objects
from gsvln.shared import weights
from gsvln.shared.boxes import BoxAnnotations
from gsvln.shared.data import DataDirectory
from gsvln.shared.errors import UserError
from gsvln.shared.files import read_json, write_json
from gsvln.shared.geometry import normalize_vectors
from gsvln.shared.records import Objects
from gsvln.shared.store import Shard, TierData, write_shard
from gsvln.shared.store.directory import get_shard_path, list_scans
from tests.helpers.synthetic import make_random_tokens

FEATURE_DIM = 32
MARKUP = "Walk </script><script>window.ran = 1</script> <img src=x onerror='window.ran = 1'> & stop"
# CLIP ViT-B/32 is a third of the size of SigLIP, so it loads faster.
FAST_CONFIG = replace(
    PRESETS["fast"], clip=replace(PRESETS["fast"].clip, model=weights.CLIP_B32, crop_size=128, instances="masked")
)
LIGHT_CONFIG = replace(
    FAST_CONFIG,
    segment=replace(FAST_CONFIG.segment, image_size=128, rounds=0),
    clip=replace(FAST_CONFIG.clip, view_size=64, instances="region"),
    seed=replace(FAST_CONFIG.seed, gaussians=1500),
    fit=FitConfig(face_size=48, steps=2),
)
LIGHT_MAP_FLAGS = [
    "--preset=fast",
    "--segment.image-size=128",
    "--segment.rounds=0",
    f"--clip.model={weights.CLIP_B32}",
    "--clip.crop-size=128",
    "--clip.view-size=64",
    "--clip.instances=region",
    "--seed.gaussians=1500",
    "--fit.face-size=48",
    "--fit.steps=2",
]
TINY_TRAIN_FLAGS = [
    "--preset=small",
    "--model.text-layers=1",
    "--model.width=32",
    "--model.components=16",
    "--train.pretrain-batch=4",
    "--train.finetune-batch=2",
    "--train.validation-episodes=12",
    "--train.validations=4",
    "--budget.steps=24",
]


def write_random_shards(data, maps, objects=True, settings=None):
    """Write a shard of random tokens to `maps` for every scan of `data`, and return `maps`."""
    for seed, scan in enumerate(data.scan_ids):
        graph = data.graph(scan)
        rng = np.random.default_rng(seed)
        tokens = [make_random_tokens(rng, int(rng.integers(0, 9)), FEATURE_DIM) for _ in graph.viewpoints]
        tiers = [TierData(settings or {"source": "noise"}, tokens)]
        if objects:
            boxes = [BoxAnnotations(data).read_boxes(scan, viewpoint) for viewpoint in graph.viewpoints]
            object_records = [_make_random_objects(viewpoint_boxes, rng) for viewpoint_boxes in boxes]
            tiers.append(TierData({"source": "noise"}, object_records))
        write_shard(get_shard_path(maps, scan), scan, graph.viewpoints, graph.positions_m, *tiers)
    return maps


def _make_random_objects(boxes, rng):
    ids, *geometry = locate_objects(boxes)
    features = normalize_vectors(rng.normal(size=(len(ids), FEATURE_DIM)))
    return Objects(ids, features, *geometry)


def write_tiny_clip(directory, vision_overrides, text_overrides):
    """Write an open_clip model with random weights to `directory`, and return it and its `Weights`."""
    import open_clip

    torch.manual_seed(0)
    vision_config = {"layers": 2, "width": 32, "head_width": 16, "patch_size": 16, "image_size": 64}
    text_config = {"layers": 2, "width": 32, "heads": 2}
    config = {"embed_dim": 16, "vision_cfg": vision_config | vision_overrides, "text_cfg": text_config | text_overrides}
    model = open_clip.CLIP(**config).eval().requires_grad_(False)
    save_file(model.state_dict(), directory / weights.CLIP_FILES[0])
    write_json(directory / weights.CLIP_FILES[1], {"model_cfg": config})
    return model, weights.find_weights(str(directory), weights.CLIP_FILES)


def update_json(path, transform):
    """Replace the JSON value at `path` by `transform` of it."""
    write_json(path, transform(read_json(path)))


class DtypeRecorder(TorchDispatchMode):
    """Records the dtypes of all tensors that are passed to PyTorch's kernels."""

    def __init__(self):
        super().__init__()
        self.dtypes = set()

    def __torch_dispatch__(self, kernel, types, args=(), kwargs=None):
        self.dtypes |= {argument.dtype for argument in args if isinstance(argument, torch.Tensor)}
        return kernel(*args, **kwargs or {})


def copy_first_viewpoints(houses, directory, viewpoint_count):
    """Copy the first house to `directory`, with only `viewpoint_count` viewpoints included and no annotations."""
    shutil.copytree(houses.scans / "house0", directory / "scans" / "house0")
    nodes = json.loads((houses.connectivity / "house0_connectivity.json").read_text())
    nodes = [node | {"included": index < viewpoint_count} for index, node in enumerate(nodes)]
    (directory / "connectivity").mkdir()
    (directory / "connectivity" / "house0_connectivity.json").write_text(json.dumps(nodes))
    return DataDirectory(directory)


def make_crashing_worker(spec, device, decoder_count):
    """Return a worker that builds nothing, exits at the viewpoint "fatal", and raises UserError at "refused"."""

    def run_tasks(tasks):
        if any(task.viewpoint == "fatal" for task in tasks):
            os._exit(1)
        if any(task.viewpoint == "refused" for task in tasks):
            raise UserError("no use")
        return [TaskResult(task) for task in tasks]

    return run_tasks


def assert_same_maps(actual_maps, expected_maps):
    """Assert equality up to the rounding of another thread count, which grows with range as the fit's steps do."""
    assert list_scans(actual_maps) == list_scans(expected_maps)
    for scan in list_scans(actual_maps):
        with Shard(get_shard_path(actual_maps, scan)) as actual, Shard(get_shard_path(expected_maps, scan)) as expected:
            actual.verify_checksums()
            assert actual.viewpoints == expected.viewpoints
            assert actual.tiers == expected.tiers
            expected_fingerprint = expected.read_attribute("tokens", "inputs_fingerprint")
            assert actual.read_attribute("tokens", "inputs_fingerprint") == expected_fingerprint
            for tier, name in (("tokens", "view_clip"), ("tokens", "instance_features"), ("gaussians", "means_m")):
                expected_array = expected.read_array(tier, name)
                np.testing.assert_allclose(actual.read_array(tier, name), expected_array, rtol=0.01, atol=0.01)


def wait_until(condition, timeout_seconds=240):
    """Poll until `condition()` is true. The timeout only prevents a broken test from hanging."""
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline, f"the condition was still false after {timeout_seconds} seconds"
        time.sleep(0.02)
