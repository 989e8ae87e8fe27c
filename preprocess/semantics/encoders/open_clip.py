"""Encoders that use open_clip's forward pass, and the loader that selects the encoder class for a model."""

from functools import cached_property
from typing import Any, Self

import open_clip
import torch
import torch.nn.functional as F
from jaxtyping import Float
from safetensors import SafetensorError
from safetensors.torch import load_file
from timm.layers import resample_abs_pos_embed
from torch import Tensor
from torchvision.transforms.functional import normalize

from gsvln.preprocess.config import ClipConfig
from gsvln.preprocess.semantics.encoders.clip import load_clip_encoder
from gsvln.preprocess.semantics.encoders.clip_config import (
    fetch_tokenizer,
    is_siglip,
    is_standard_clip,
    read_clip_config,
)
from gsvln.preprocess.semantics.interfaces import Encoder, in_batches
from gsvln.shared.errors import UserError
from gsvln.shared.weights import Weights

REDUCED_GRID_SIZE = 6  # patches per side. SigLIP 2 names objects nearly as well as at 14, and much worse at 5.


def load_open_clip(weights: Weights, config: ClipConfig, device: torch.device) -> Encoder:
    """Load any open_clip model, with a class that embeds regions efficiently if one supports the architecture.

    Args:
        weights: The checkpoint, with its open_clip configuration in the same directory.
        config: Unused. Every loader in `ENCODERS` receives it.
        device: The device to run on.
    """
    open_clip_config = read_clip_config(weights)
    if is_standard_clip(open_clip_config):
        return load_clip_encoder(weights, device)
    if is_siglip(open_clip_config):
        return SiglipEncoder.from_weights(weights, device)
    return OpenClipEncoder.from_weights(weights, device)


class OpenClipEncoder(Encoder):
    """An `Encoder` for any open_clip model, at the model's fixed resolution. Every region costs a forward pass."""

    def __init__(self, model: Any, weights: Weights, device: torch.device) -> None:
        self.model = model.eval().requires_grad_(False)
        self.weights = weights
        self.device = device
        self.preprocess_config = open_clip.get_model_preprocess_cfg(model)

    @classmethod
    def from_weights(cls, weights: Weights, device: torch.device) -> Self:
        """Load the checkpoint `weights` onto `device`.

        Raises:
            UserError: If open_clip rejects the checkpoint or its configuration.
        """
        try:
            model = cls._load_model(weights, device)
        except (RuntimeError, TypeError, ValueError, AssertionError, SafetensorError) as error:
            raise UserError(f"open_clip cannot load {weights.path} ({error}). Download the model again.") from error
        return cls(model, weights, device)

    @staticmethod
    def _load_model(weights: Weights, device: torch.device) -> Any:
        return open_clip.create_model(_format_model_name(weights), require_pretrained=True).to(device)

    def image_size(self, requested_size: int) -> int:
        """Return the model's training resolution, regardless of `requested_size`."""
        size = self.preprocess_config["size"]
        return size if isinstance(size, int) else size[0]

    def embed_texts(self, texts: list[str]) -> Float[Tensor, "text feature_dim"]:
        """Embed `texts` with the model's tokenizer and text tower."""
        return self.model.encode_text(self._tokenizer(texts).to(self.device), normalize=True)

    def embed_images(self, images: Float[Tensor, "image 3 size size"]) -> Float[Tensor, "image feature_dim"]:
        """Embed `images` with the model's vision tower."""
        return in_batches(self.model.encode_image, self._normalize_images(images))

    def _normalize_images(self, images: Float[Tensor, "image 3 size size"]) -> Float[Tensor, "image 3 size size"]:
        return normalize(images, self.preprocess_config["mean"], self.preprocess_config["std"])

    @cached_property
    def _tokenizer(self) -> Any:
        fetch_tokenizer(self.weights)
        return open_clip.get_tokenizer(_format_model_name(self.weights))


class SiglipEncoder(OpenClipEncoder):
    """An `Encoder` for SigLIP, which embeds a region by averaging its patches in the pooling head."""

    @staticmethod
    def _load_model(weights: Weights, device: torch.device) -> Any:
        """Move only the vision tower to `device`. The text tower, 75% of the weights, stays memory-mapped."""
        config = read_clip_config(weights)
        model_arguments = {name: value for name, value in config["model_cfg"].items() if name != "custom_text"}
        with torch.device("meta"):
            model = open_clip.CustomTextCLIP(**model_arguments)
        model.load_state_dict(load_file(weights.path), assign=True)
        image_size = config["model_cfg"]["vision_cfg"]["image_size"]
        open_clip.set_model_preprocess_cfg(model, config["preprocess_cfg"] | {"size": image_size})
        model.float()
        model.visual.to(device)
        return model

    def embed_texts(self, texts: list[str]) -> Float[Tensor, "text feature_dim"]:
        """Embed `texts`. The first call moves the text tower to the device."""
        self.model.text.to(self.device)
        return super().embed_texts(texts)

    def embed_masked(
        self, images: Float[Tensor, "image 3 size size"], coverage: Float[Tensor, "image cell"]
    ) -> Float[Tensor, "image feature_dim"]:
        """Embed one object in every image of `images`, weighting a patch by its `coverage`."""
        return self.embed_parts(images, coverage[:, None])[:, 0]

    def embed_parts(
        self, images: Float[Tensor, "image 3 size size"], coverage: Float[Tensor, "image part cell"]
    ) -> Float[Tensor, "image part feature_dim"]:
        """Embed all parts of `images` in one pass of the trunk, weighting a patch by the part's `coverage`."""
        return in_batches(self._encode_parts, self._normalize_images(images), coverage)

    def get_reduced_size(self, image_size: int) -> int:
        """Return the side of `REDUCED_GRID_SIZE` patches, regardless of `image_size`."""
        return REDUCED_GRID_SIZE * self.model.visual.trunk.patch_embed.patch_size[0]

    def region_grid(self, image_size: int) -> int:
        """Return the number of patches per side of an image of side `image_size`."""
        return image_size // self.model.visual.trunk.patch_embed.patch_size[0]

    def _encode_parts(
        self, images: Float[Tensor, "image 3 size size"], coverage: Float[Tensor, "image part cell"]
    ) -> Float[Tensor, "image part feature_dim"]:
        """Run the pooling head with `coverage` as its attention weights.

        The head's own query would select the patches that summarize the whole image, even within a part.
        """
        trunk = self.model.visual.trunk
        pool = trunk.attn_pool
        patches = trunk.patch_embed.proj(images)  # (image, width, grid, grid)
        position_embeddings = resample_abs_pos_embed(trunk.pos_embed, patches.shape[2:], num_prefix_tokens=0)
        patches = trunk.norm(trunk.blocks(patches.flatten(2).mT + position_embeddings))  # (image, patch, width)
        # The weights sum to 1, so averaging commutes with the value projection.
        _, values = pool.kv(F.normalize(coverage, p=1, dim=2) @ patches).chunk(2, -1)  # (image, part, width)
        pooled = pool.proj(values)
        return pooled + pool.mlp(pool.norm(pooled))


def _format_model_name(weights: Weights) -> str:
    """Return the name by which open_clip's factories load the directory of `weights`."""
    return f"local-dir:{weights.path.parent}"
