"""Meta's original SAM (ViT-B, L or H), run through the `segment-anything` package."""

import pickle
from typing import Any

import torch
from jaxtyping import Float, Int
from segment_anything import sam_model_registry
from torch import Tensor

from gsvln.preprocess.semantics.segmenters.sam_interface import DecodedMasks, ImageEmbeddings
from gsvln.shared.errors import UserError
from gsvln.shared.weights import Weights

ARCHITECTURE_BY_WIDTH = {768: "vit_b", 1024: "vit_l", 1280: "vit_h"}


def load_sam1(weights: Weights, device: torch.device) -> "Sam1":
    """Load the .pth checkpoint `weights` onto `device`. The embedding width identifies the architecture.

    Raises:
        UserError: If the file is not a complete ViT-B, L or H checkpoint.
    """
    try:
        state_dict = torch.load(weights.path, map_location="cpu", weights_only=True)
        width = state_dict["image_encoder.pos_embed"].shape[-1]
        model = sam_model_registry[ARCHITECTURE_BY_WIDTH[width]]()
        model.load_state_dict(state_dict)
    except (KeyError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
        raise UserError(
            f"{weights.path} is not a complete SAM ViT-B, L or H checkpoint. For SAM 2.1, pass the model's directory."
        ) from error
    return Sam1(model.to(device))


class Sam1:
    """A `SamModel` that wraps a model of `segment-anything`."""

    image_size = 1024  # fixed by the position embeddings

    def __init__(self, model: Any) -> None:
        self.model = model.eval().requires_grad_(False)

    def encode_images(self, images: Float[Tensor, "image 3 size size"]) -> ImageEmbeddings:
        """Encode `images` one at a time, because global attention needs 1 GB per image."""
        embeddings = [self.model.image_encoder(self.model.preprocess(255 * image[None])) for image in images]
        return [torch.cat(embeddings)]

    def decode_masks(
        self,
        embeddings: ImageEmbeddings,
        image_indices: Int[Tensor, " prompt"],
        points: Float[Tensor, "prompt 2"],
        min_quality: float,
    ) -> DecodedMasks:
        """Predict three masks for every point prompt. `SamModel` describes the arguments."""
        prompt_encoder = self.model.prompt_encoder
        results = []
        for image_index in image_indices.unique():  # The mask decoder accepts only one image per call.
            rows = (image_indices == image_index).nonzero()[:, 0]
            points_px = points[rows, None] * self.image_size - 0.5  # (prompt, 1, 2)
            foreground_labels = torch.ones_like(rows)[:, None]
            sparse_prompts, dense_prompts = prompt_encoder((points_px, foreground_labels), boxes=None, masks=None)
            logits, quality = self.model.mask_decoder(
                image_embeddings=embeddings[0][image_index][None],
                image_pe=prompt_encoder.get_dense_pe(),
                sparse_prompt_embeddings=sparse_prompts,
                dense_prompt_embeddings=dense_prompts,
                multimask_output=True,
            )
            is_selected = quality.amax(1) > min_quality
            results.append((rows[is_selected], quality[is_selected].float(), logits[is_selected].float()))
        prompt_indices, quality, logits = (torch.cat(tensors) for tensors in zip(*results, strict=True))
        return prompt_indices, quality, logits
