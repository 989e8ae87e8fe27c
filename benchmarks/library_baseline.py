"""The library-default baseline: SAM and CLIP as their libraries' examples call them.

It uses our rasterizer and optimizer, because no other runs on a CPU.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import open_clip
import torch
import torch.nn.functional as F
import transformers
from jaxtyping import Bool, Float
from PIL import Image
from torch import Tensor

from gsvln.preprocess.builder import Timer, ViewpointMap
from gsvln.preprocess.cameras import Cameras
from gsvln.preprocess.config import PRESETS
from gsvln.preprocess.panorama import FACE_SIZE, Panorama
from gsvln.preprocess.semantics.grouping.groups import Groups, describe_groups, group_by_mask, rasterize_masks
from gsvln.preprocess.semantics.interfaces import Masks
from gsvln.shared import geometry, weights
from tests.helpers.synthetic import build_map_from_groups

CONFIG = PRESETS["paper"]  # 50,000 uniform Gaussians, 15 steps, SSIM at every pixel
CLIP_BATCH_SIZE = 16
MASK_LOGIT = 3.0  # The pipeline returns binary masks, which become logits of plus or minus this value.

FaceMasks = Bool[np.ndarray, "mask size size"]


@dataclass(frozen=True)
class MaskInstances:
    """One instance per mask, since the baseline merges none."""

    features: Float[Tensor, "mask feature_dim"]
    directions: Float[np.ndarray, "mask 3"]


@dataclass(frozen=True)
class LibraryBaseline:
    """Builds a map with transformers' mask-generation pipeline and OpenCLIP."""

    mask_generator: Callable[..., Any]
    generator_options: dict[str, int]
    clip_model: Any
    clip_transform: Callable[[Image.Image], Tensor]
    device: torch.device
    dtype: torch.dtype

    @classmethod
    def from_pretrained(
        cls, device: torch.device, dtype: torch.dtype = torch.float32, **generator_options: int
    ) -> Self:
        """Load SAM 2.1 tiny and CLIP B/16.

        Args:
            device: Where the models run.
            dtype: float32, or bfloat16 for autocast.
            generator_options: Overrides of the mask-generation pipeline's defaults, such as `points_per_crop`.
        """
        sam_directory = weights.find_weights(weights.SAM, (*weights.SAM_FILES, "preprocessor_config.json")).path.parent
        mask_generator = transformers.pipeline(
            "mask-generation", str(sam_directory), device=device, model_kwargs={"use_kernels": False}
        )
        clip_path = weights.find_weights(weights.CLIP_B16, weights.CLIP_FILES).path
        clip_model, _, clip_transform = open_clip.create_model_and_transforms(
            "ViT-B-16-quickgelu", str(clip_path), device=device
        )
        return cls(mask_generator, generator_options, clip_model.eval(), clip_transform, device, dtype)

    def build_map(self, panorama: Panorama, timer: Timer) -> tuple[ViewpointMap, MaskInstances]:
        """Build the map of `panorama`, with `timer` around every stage, and return it with the embedded masks."""
        with timer("segment"):
            masks = [self._generate_masks(Image.fromarray(face)) for face in panorama.colour.numpy()]
        with timer("embed"):
            instances = self._embed_masks(panorama, masks)
            view_features = self._embed_views(panorama)
        with timer("group"):
            panorama = panorama.to(self.device)
            groups = self._group_pixels(panorama, masks)
            nearest_indices = (groups.directions.cpu().numpy() @ instances.directions.T).argmax(1)
        group_features = instances.features[nearest_indices]
        return build_map_from_groups(panorama, groups, view_features, group_features, CONFIG, timer), instances

    def _generate_masks(self, image: Image.Image) -> FaceMasks:
        with self._enable_autocast():
            masks = self.mask_generator(image, **self.generator_options)["masks"]
        return np.array([mask.cpu().numpy() for mask in masks], dtype=bool).reshape(-1, image.height, image.width)

    def _embed_masks(self, panorama: Panorama, masks: list[FaceMasks]) -> MaskInstances:
        """Embed the bounding-box crop of every non-empty mask."""
        rays = panorama.get_cube_cameras(FACE_SIZE).compute_rays().numpy()
        crops = []
        directions = []
        for face, face_masks in enumerate(masks):
            for mask in filter(np.any, face_masks):
                y, x = mask.nonzero()
                crop = panorama.colour[face, y.min() : y.max() + 1, x.min() : x.max() + 1]
                crops.append(Image.fromarray(crop.numpy()))
                directions.append(geometry.normalize_vectors(rays[face, y, x].mean(0)))
        return MaskInstances(self._embed_images(crops), np.array(directions))

    def _embed_views(self, panorama: Panorama) -> Float[Tensor, "36 feature_dim"]:
        cpu = torch.device("cpu")
        cameras = Cameras.from_fov(geometry.WORLD_FROM_VIEWS, geometry.VIEW_TAN_HALF_HEIGHT, 640, 480, cpu)
        images = (255 * panorama.sample_colours(cameras)).byte().permute(0, 2, 3, 1).numpy()  # (36, 480, 640, 3)
        return self._embed_images([Image.fromarray(image) for image in images])

    def _group_pixels(self, panorama: Panorama, masks: list[FaceMasks]) -> Groups:
        """Assign every pixel to its smallest mask."""
        binary_masks = torch.from_numpy(np.concatenate(masks)).to(self.device)
        mask_counts = torch.tensor([len(face_masks) for face_masks in masks])
        face_indices = torch.arange(6).repeat_interleave(mask_counts).to(self.device)
        logits = 2 * MASK_LOGIT * binary_masks - MASK_LOGIT
        scored_masks = Masks(face_indices, torch.ones_like(face_indices).float(), logits)
        cameras = panorama.get_cube_cameras(CONFIG.fit.face_size)
        labels = group_by_mask(rasterize_masks(scored_masks, cameras.width), CONFIG.group).labels
        return describe_groups(torch.from_numpy(labels).to(self.device), cameras)

    @torch.no_grad()
    def _embed_images(self, images: list[Image.Image]) -> Float[Tensor, "image feature_dim"]:
        pixels = torch.stack([self.clip_transform(image) for image in images]).to(self.device)
        with self._enable_autocast():
            features = torch.cat([self.clip_model.encode_image(batch) for batch in pixels.split(CLIP_BATCH_SIZE)])
            return F.normalize(features.float()).cpu()

    def _enable_autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16)
