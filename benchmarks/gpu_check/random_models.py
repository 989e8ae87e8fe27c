"""The segmenter and encoder with random weights, for timing on a machine without the pretrained ones."""

import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import open_clip
import torch
import transformers
from safetensors.torch import save_file
from torch import Tensor

from gsvln.preprocess.config import ClipConfig, SegmentConfig
from gsvln.preprocess.semantics.encoders.open_clip import load_open_clip
from gsvln.preprocess.semantics.interfaces import Encoder, Segmenter
from gsvln.preprocess.semantics.segmenters.prompting import SamSegmenter
from gsvln.preprocess.semantics.segmenters.sam2 import Sam2, set_image_size
from gsvln.shared import weights

DISC_LOGIT_SLOPE = 900  # per image width, which is steep enough to pass the stability threshold


class RandomSam:
    """Runs all of SAM's computation, then replaces its masks by a small disc around the prompt.

    The numbers of prompts and instances are then close to those of a real viewpoint, and vary as they do.
    """

    def __init__(self, image_size: int, device: torch.device) -> None:
        self.image_size = image_size
        self.rng = np.random.default_rng(0)
        self.sam = Sam2(transformers.Sam2Model(set_image_size(transformers.Sam2Config(), image_size)).to(device))
        self.encode_images = self.sam.encode_images

    def decode_masks(
        self, encoded: Any, image: Tensor, points: Tensor, min_quality: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Decode all prompts regardless of `min_quality`, and return discs with a random quality of 0 or 1."""
        prompt_indices, quality, logits = self.sam.decode_masks(encoded, image, points, -1)
        coordinates = torch.linspace(0, 1, logits.shape[-1], device=points.device)
        x, y = points.T[:, :, None, None, None]  # (prompt, 1, 1, 1)
        distances = torch.hypot(coordinates - x, coordinates[:, None] - y)  # (prompt, 1, size, size)
        disc_logits = DISC_LOGIT_SLOPE * (self.rng.uniform(0.03, 0.12) - distances)
        is_accepted = torch.rand_like(quality[:, :1]) < self.rng.uniform(0.15, 0.7)
        return prompt_indices, is_accepted.float().expand_as(quality), disc_logits.expand_as(logits)


def build_random_segmenter(config: SegmentConfig, device: torch.device) -> Segmenter:
    """Build SAM 2 with `config` and random weights on `device`."""
    return SamSegmenter(RandomSam(config.image_size, device), config)


def build_random_encoder(config: ClipConfig, device: torch.device) -> Encoder:
    """Build the default SigLIP 2 encoder with `config` and random weights on `device`."""
    model_config = open_clip.get_model_config("ViT-B-16-SigLIP2")
    model_config["text_cfg"] |= {"vocab_size": 100, "layers": 1}  # Building a map never runs the text tower.
    model = open_clip.CustomTextCLIP(**{name: value for name, value in model_config.items() if name != "custom_text"})
    hub_config = {"model_cfg": model_config, "preprocess_cfg": {"mean": [0.5] * 3, "std": [0.5] * 3}}
    with tempfile.TemporaryDirectory() as directory:
        save_file(model.state_dict(), Path(directory, weights.CLIP_FILES[0]))
        Path(directory, weights.CLIP_FILES[1]).write_text(json.dumps(hub_config))
        return load_open_clip(weights.find_weights(directory, weights.CLIP_FILES), config, device)
