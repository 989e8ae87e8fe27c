"""The map-building pipeline: segment, embed, fit and pool a batch of panoramas."""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from gsvln.preprocess.config import FitConfig, MapConfig
from gsvln.preprocess.gaussians.initialization import initialize_gaussians
from gsvln.preprocess.gaussians.losses import QualityMetrics, compute_quality_metrics
from gsvln.preprocess.gaussians.optimization import optimize_gaussians
from gsvln.preprocess.gaussians.render import render_splats
from gsvln.preprocess.gaussians.splats import Splats
from gsvln.preprocess.models import PretrainedModel
from gsvln.preprocess.panorama import Panorama
from gsvln.preprocess.pooling import pool
from gsvln.preprocess.semantics.embedding import embed_panoramas
from gsvln.preprocess.semantics.grouping.groups import describe_groups, group_by_mask, rasterize_masks
from gsvln.preprocess.semantics.grouping.mask_hierarchy import ObjectMasks, rasterize_object_masks
from gsvln.preprocess.semantics.grouping.region_merging import group_by_object
from gsvln.preprocess.semantics.grouping.surfaces import Surfaces
from gsvln.preprocess.semantics.interfaces import Encoder, Segmenter
from gsvln.shared.gpu_memory import gpu_memory
from gsvln.shared.records import Gaussians, GroupLabels, Semantics, Tokens

VIEWPOINT_BYTES_PER_PIXEL = 2500  # GPU memory of one viewpoint, per pixel of the segmenter's input image
R3_INCREMENTS = (0.8191725134, 0.6710436067, 0.5497004779)  # of the R3 low-discrepancy sequence

Timer = Callable[[str], AbstractContextManager[object]]
"""Returns a context manager that wraps the named stage, so that a benchmark can time it."""


@dataclass(frozen=True)
class FitResult:
    """The optimized Gaussians of one viewpoint, and their reconstruction quality."""

    gaussians: Gaussians
    quality: QualityMetrics


@dataclass(frozen=True)
class ViewpointMap:
    """The outputs of all stages for one viewpoint."""

    groups: GroupLabels
    semantics: Semantics
    gaussians: Gaussians
    tokens: Tokens
    quality: QualityMetrics

    @staticmethod
    def from_stage_outputs(groups: GroupLabels, semantics: Semantics, fit_result: FitResult) -> "ViewpointMap":
        """Pool tokens from `fit_result` and `semantics`, and return them with the earlier stages' outputs."""
        tokens = pool(fit_result.gaussians, semantics)
        return ViewpointMap(groups, semantics, fit_result.gaussians, tokens, fit_result.quality)


class LazyModels:
    """The segmenter and the encoder on `device`. Both load lazily, so a skipped stage needs no weights."""

    def __init__(self, segmenter: PretrainedModel, encoder: PretrainedModel, device: torch.device) -> None:
        self._segmenter = segmenter
        self._encoder = encoder
        self.device = device

    @cached_property
    def segmenter(self) -> Segmenter:
        """The segmenter, loaded on first access."""
        return self._segmenter.load(self.device)

    @cached_property
    def encoder(self) -> Encoder:
        """The image and text encoder, loaded on first access."""
        return self._encoder.load(self.device)


@dataclass(frozen=True)
class MapBuilder:
    """Builds one semantic 3D Gaussian map per panorama."""

    models: LazyModels
    config: MapConfig
    timer: Timer = nullcontext
    gpu_executor: Executor | None = None
    """The single thread that launches GPU kernels. It serves other calls while a call groups or pools on the CPU."""

    def build_maps(
        self,
        panoramas: Sequence[Panorama],
        groups: Sequence[GroupLabels] = (),
        semantics: Sequence[Semantics] = (),
        fit_results: Sequence[FitResult] = (),
    ) -> list[ViewpointMap]:
        """Segment, embed, fit and pool a batch of panoramas (equations 1 to 8, 13 and 14).

        Args:
            panoramas: One RGB-D panorama per viewpoint.
            groups: Cached instance labels, one per panorama, or empty to run that stage.
            semantics: Cached embeddings, likewise.
            fit_results: Cached Gaussians, likewise.

        Returns:
            One map per panorama. A map does not depend on the other panoramas of the batch.
        """
        groups = groups or self._group_pixels(panoramas)
        semantics = semantics or self._run_on_device(self._embed_groups, panoramas, groups)
        fit_results = fit_results or self._run_on_device(self._fit_gaussians, panoramas, groups, semantics)
        return self._pool_tokens(groups, semantics, fit_results)

    def _group_pixels(self, panoramas: Sequence[Panorama]) -> list[GroupLabels]:
        """Assign every pixel to an instance: segment on the device, then merge regions on the CPU."""
        segmentations = self._run_on_device(self._segment_faces, panoramas)
        with self.timer("group"):
            return [
                group_by_object(segmentation, self.config.group)
                if isinstance(segmentation, ObjectMasks)
                else group_by_mask(segmentation, self.config.group)
                for segmentation in segmentations
            ]

    def _segment_faces(self, panoramas: Sequence[Panorama]) -> list[ObjectMasks | Int[np.ndarray, "6 size size"]]:
        """Segment the six cube faces of every panorama, and rasterize the masks into label images."""
        segmenter = self.models.segmenter
        face_size = self.config.fit.face_size
        with self.timer("segment"):
            panoramas = [panorama.to(self.models.device) for panorama in panoramas]
            batch_masks = segmenter(torch.cat([panorama.resize_colour(segmenter.image_size) for panorama in panoramas]))
        with self.timer("group"):
            panorama_masks = [batch_masks.select_images(6 * index, 6 * index + 6) for index in range(len(panoramas))]
            if self.config.group.by == "mask":
                return [rasterize_masks(masks, face_size) for masks in panorama_masks]
            return [
                rasterize_object_masks(masks, Surfaces.from_faces(panorama.resample_faces(face_size)))
                for masks, panorama in zip(panorama_masks, panoramas, strict=True)
            ]

    def _embed_groups(self, panoramas: Sequence[Panorama], groups: Sequence[GroupLabels]) -> list[Semantics]:
        """Encode the instances and the 36 views of every panorama (equation 7)."""
        encoder = self.models.encoder
        device = self.models.device
        face_size = self.config.fit.face_size
        with self.timer("embed"):
            panoramas = [panorama.to(device) for panorama in panoramas]
            group_geometries = [
                describe_groups(
                    torch.as_tensor(grouping.labels, device=device),
                    panorama.get_cube_cameras(face_size),
                    grouping.is_room,
                )
                for panorama, grouping in zip(panoramas, groups, strict=True)
            ]
            return embed_panoramas(encoder, panoramas, group_geometries, self.config.clip)

    def _fit_gaussians(
        self, panoramas: Sequence[Panorama], groups: Sequence[GroupLabels], semantics: Sequence[Semantics]
    ) -> list[FitResult]:
        return [
            reconstruct_gaussians(
                panorama.to(self.models.device), grouping, embeddings.features, self.config, self.timer
            )
            for panorama, grouping, embeddings in zip(panoramas, groups, semantics, strict=True)
        ]

    def _pool_tokens(
        self, groups: Sequence[GroupLabels], semantics: Sequence[Semantics], fit_results: Sequence[FitResult]
    ) -> list[ViewpointMap]:
        with self.timer("pool"):
            return [
                ViewpointMap.from_stage_outputs(*outputs)
                for outputs in zip(groups, semantics, fit_results, strict=True)
            ]

    def _run_on_device[Result](self, stage: Callable[..., list[Result]], *inputs: Sequence[object]) -> list[Result]:
        """Run `stage` in batches that fit the device's memory. Every sequence in `inputs` has an item per viewpoint."""

        def run_batches() -> list[Result]:
            viewpoint_count = len(inputs[0])
            batch_size = viewpoint_count
            if self.models.device.type == "cuda":
                bytes_per_viewpoint = VIEWPOINT_BYTES_PER_PIXEL * self.config.segment.image_size**2
                batch_size = gpu_memory.select_batch_size(viewpoint_count, bytes_per_viewpoint)
            results = []
            for start in range(0, viewpoint_count, batch_size):
                batch = [sequence[start : start + batch_size] for sequence in inputs]
                results.extend(stage(*batch))
            return results

        if self.gpu_executor:
            return self.gpu_executor.submit(gpu_memory.retry_on_oom, run_batches).result()
        return gpu_memory.retry_on_oom(run_batches)


def reconstruct_gaussians(
    panorama: Panorama,
    groups: GroupLabels,
    features: Float[np.ndarray, "instance feature_dim"],
    config: MapConfig,
    timer: Timer = nullcontext,
) -> FitResult:
    """Initialize and optimize the Gaussians of one panorama (equations 1 to 6, 8, 13 and 14).

    Args:
        panorama: The RGB-D panorama, on the device that runs the optimization.
        groups: The instance label of every pixel.
        features: The CLIP embedding of every instance.
        config: Map settings, of which the `seed` and `fit` sections apply.
        timer: Wraps every stage.

    Returns:
        The Gaussians, quantized as a shard stores them, and their quality after that quantization.
    """
    device = panorama.colour.device
    with timer("seed"):
        faces = panorama.resample_faces(config.fit.face_size)
        labels = torch.as_tensor(groups.labels, device=device)
        splats, instance_ids = initialize_gaussians(faces, labels, config.seed)
    with timer("fit"):
        instance_sigma = _compute_sigma_targets(torch.as_tensor(features, device=device), config.fit)
        splats = optimize_gaussians(splats, instance_ids, faces, labels, instance_sigma, config.fit)
        gaussians = splats.to_record(instance_ids)
    with timer("pool"):
        rendering = render_splats(Splats.from_record(gaussians, device), faces.cameras)
        return FitResult(gaussians, compute_quality_metrics(rendering, faces))


def _compute_sigma_targets(
    features: Float[Tensor, "instance feature_dim"], config: FitConfig
) -> Float[Tensor, "instance channel"]:
    """Return the target of the semantic attribute σ for every instance: its mean feature, or a 3-channel code."""
    if config.sigma == "mean":
        return features.mean(1, keepdim=True)
    # A low-discrepancy sequence separates any two codes. The offset separates them from an empty pixel's zero.
    instance_numbers = torch.arange(1, len(features) + 1, device=features.device)
    codes = instance_numbers[:, None] * features.new_tensor(R3_INCREMENTS) % 1
    return 0.2 + 0.8 * codes
