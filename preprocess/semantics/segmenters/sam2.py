"""SAM 2.1 from transformers, with a mask decoder that is optimized for many single-point prompts.

A prompt has 8 tokens and an image about 1,000 or more. The library's decoder projects the image tokens again for
every prompt. Folding those projections into the prompt tokens gives the same result with half the FLOPs.

In the einsum equations, p is the prompt, t the prompt token, h the head, d the head dimension and c the model width.
"""

from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from jaxtyping import Float, Int
from torch import Tensor

from gsvln.preprocess.semantics.segmenters.sam_interface import DecodedMasks, ImageEmbeddings
from gsvln.shared.errors import UserError
from gsvln.shared.weights import Weights

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
FEATURE_STRIDES = (4, 8, 16)

PromptTokens = Float[Tensor, "prompt token width"]
ImageTokens = Float[Tensor, "prompt pixel width"]


def set_image_size(config: Any, image_size: int) -> Any:
    """Set the input resolution of the `Sam2Config` `config` to `image_size`, in place, and return `config`."""
    config.prompt_encoder_config.image_size = image_size
    config.vision_config.backbone_feature_sizes = [[image_size // stride] * 2 for stride in FEATURE_STRIDES]
    return config


def load_sam2(weights: Weights, image_size: int, device: torch.device) -> "Sam2":
    """Load the SAM 2.1 checkpoint `weights` onto `device`, for images with a side of `image_size` pixels.

    Raises:
        UserError: If the checkpoint lacks a parameter of the model.
    """
    import transformers

    transformers.logging.set_verbosity_error()  # The checkpoint's video modules are intentionally unused.
    transformers.logging.disable_progress_bar()
    directory = weights.path.parent
    config = set_image_size(transformers.Sam2Config.from_pretrained(directory), image_size)
    # On a GPU, transformers would otherwise download kernels from the Hub.
    model, loading_info = transformers.Sam2Model.from_pretrained(
        directory, config=config, output_loading_info=True, use_kernels=False
    )
    missing_keys = loading_info["missing_keys"]
    if missing_keys:
        raise UserError(f"{weights.path} is not a complete SAM 2.1 model: {min(missing_keys)} is missing.")
    return Sam2(model.to(device))


class Sam2:
    """A `SamModel` that uses the image encoder and the decoder weights of a `transformers.Sam2Model`."""

    def __init__(self, model: Any) -> None:
        self.model = model.eval().requires_grad_(False)
        self.image_size: int = model.prompt_encoder.input_image_size
        self.decoder = model.mask_decoder
        # (pixel, width)
        self.position_embeddings = model.get_image_wide_positional_embeddings()[0].flatten(1).T.contiguous()
        # (6, width): the object score token, the IoU token and four mask tokens
        self.output_tokens = torch.cat(
            [self.decoder.obj_score_token.weight, self.decoder.iou_token.weight, self.decoder.mask_tokens.weight]
        )
        self.mean = self.position_embeddings.new_tensor(IMAGENET_MEAN)[:, None, None]
        self.std = self.position_embeddings.new_tensor(IMAGENET_STD)[:, None, None]
        # A 2×2 transposed convolution of stride 2 is a linear map from a pixel to its four subpixels.
        self.upscale_parameters = [
            (conv.weight.permute(2, 3, 1, 0).flatten(0, 2), conv.bias.repeat(4))
            for conv in (self.decoder.upscale_conv1, self.decoder.upscale_conv2)
        ]

    def encode_images(self, images: Float[Tensor, "image 3 size size"]) -> ImageEmbeddings:
        """Encode `images` to token sequences at strides 16, 8 and 4."""
        fine, middle, coarse = self.model.get_image_embeddings((images - self.mean) / self.std)
        coarse = rearrange(coarse, "image c y x -> image (y x) c").contiguous()
        # The finer levels follow the pixel order of `_compute_mask_logits`: the subpixels of a pixel are contiguous.
        return [
            coarse + self.model.prompt_encoder.no_mask_embed.weight,
            rearrange(middle, "image c (y y1) (x x1) -> image (y x y1 x1) c", y1=2, x1=2),
            rearrange(fine, "image c (y y1 y2) (x x1 x2) -> image (y x y1 x1 y2 x2) c", y1=2, x1=2, y2=2, x2=2),
        ]

    def decode_masks(
        self,
        embeddings: ImageEmbeddings,
        image_indices: Int[Tensor, " prompt"],
        points: Float[Tensor, "prompt 2"],
        min_quality: float,
    ) -> DecodedMasks:
        """Predict three masks for every point prompt. `SamModel` describes the arguments."""
        points_px = (points * self.image_size - 0.5)[None, :, None]  # (1, prompt, 1, 2)
        foreground_labels = torch.ones_like(image_indices)[None, :, None]
        point_tokens = self.model.prompt_encoder(points_px, foreground_labels, None, None)[0][0]  # (prompt, 2, width)
        tokens = torch.cat([self.output_tokens.expand(len(points), -1, -1), point_tokens], 1)  # (prompt, 8, width)
        tokens, image_tokens = self._run_two_way_transformer(tokens, embeddings[0].index_select(0, image_indices))
        quality = self.decoder.iou_prediction_head(tokens[:, 1])[:, 1:].float()  # (prompt, 3)
        # Selecting first skips the upscaling of rejected prompts.
        selected = (quality.amax(1) > min_quality).nonzero()[:, 0]
        logits = self._compute_mask_logits(
            tokens[selected], image_tokens.index_select(0, selected), embeddings, image_indices[selected]
        )
        return selected, quality[selected], logits

    def _run_two_way_transformer(
        self, prompt_embeddings: PromptTokens, image_tokens: ImageTokens
    ) -> tuple[PromptTokens, ImageTokens]:
        """Update the prompt and image tokens. `prompt_embeddings` also serve as the prompt's positional encoding."""
        transformer = self.decoder.transformer
        tokens = prompt_embeddings
        for layer in transformer.layers:
            queries = (tokens if layer.skip_first_layer_pe else tokens + prompt_embeddings)[None]
            attended = layer.self_attn(query=queries, key=queries, value=tokens[None])[0][0]
            tokens = layer.layer_norm1(attended if layer.skip_first_layer_pe else tokens + attended)

            image_with_pe = image_tokens + self.position_embeddings
            attended = _compute_token_to_image_attention(
                layer.cross_attn_token_to_image, tokens + prompt_embeddings, image_with_pe, image_tokens
            )
            tokens = layer.layer_norm2(tokens + attended)
            tokens = layer.layer_norm3(tokens + layer.mlp(tokens))

            image_tokens = _add_image_to_token_attention(
                layer.cross_attn_image_to_token, tokens + prompt_embeddings, tokens, image_with_pe, image_tokens
            )
            image_tokens = layer.layer_norm4(image_tokens)
        image_with_pe = image_tokens + self.position_embeddings
        attended = _compute_token_to_image_attention(
            transformer.final_attn_token_to_image, tokens + prompt_embeddings, image_with_pe, image_tokens
        )
        return transformer.layer_norm_final_attn(tokens + attended), image_tokens

    def _compute_mask_logits(
        self,
        tokens: PromptTokens,
        image_tokens: ImageTokens,
        embeddings: ImageEmbeddings,
        image_indices: Int[Tensor, " prompt"],
    ) -> Float[Tensor, "prompt 3 side side"]:
        """Upscale `image_tokens` to stride 4, and classify every pixel with the weights from the hypernetworks."""
        norm = self.decoder.upscale_layer_norm
        middle = embeddings[1].index_select(0, image_indices)  # (prompt, 4 × pixel, width / 4)
        fine = embeddings[2].index_select(0, image_indices)  # (prompt, 16 × pixel, width / 8)
        pixels = F.linear(image_tokens, *self.upscale_parameters[0]).view_as(middle).add_(middle)
        pixels = F.gelu(F.layer_norm(pixels, norm.normalized_shape, norm.weight, norm.bias, norm.eps))
        pixels = F.gelu(F.linear(pixels, *self.upscale_parameters[1]).view_as(fine).add_(fine))
        # Mask token 0 is the single-mask output, which is unused.
        hypernetworks = self.decoder.output_hypernetworks_mlps
        classifiers = torch.stack([hypernetworks[index](tokens[:, 2 + index]) for index in (1, 2, 3)], 1)
        logits = classifiers @ pixels.mT  # (prompt, 3, 16 × pixel)
        pattern = "prompt mask (y x y1 x1 y2 x2) -> prompt mask (y y1 y2) (x x1 x2)"
        return rearrange(logits, pattern, y=self.image_size // FEATURE_STRIDES[-1], y1=2, x1=2, y2=2, x2=2).float()


def _split_heads(attention: Any, tensor: Float[Tensor, "..."], dim: int) -> Float[Tensor, "..."]:
    """Unflatten dimension `dim` of `tensor` to the (head, head_dim) of the `attention` module."""
    return tensor.unflatten(dim, (attention.num_attention_heads, attention.head_dim))


def _compute_token_to_image_attention(
    attention: Any, tokens_with_pe: PromptTokens, image_with_pe: ImageTokens, image_tokens: ImageTokens
) -> PromptTokens:
    """Attend from the prompt tokens to the image tokens, without projecting the image tokens."""
    queries = _split_heads(attention, attention.q_proj(tokens_with_pe), -1) * attention.scaling
    # The key projection is folded into the queries. Its bias is constant over pixels, so the softmax cancels it.
    queries = torch.einsum("pthd,hdc->pthc", queries, _split_heads(attention, attention.k_proj.weight, 0))
    weights = (queries.flatten(1, 2) @ image_with_pe.mT).softmax(-1)  # (prompt, token × head, pixel)
    pooled = (weights @ image_tokens).view(queries.shape)  # (prompt, token, head, width)
    values = torch.einsum("pthc,hdc->pthd", pooled, _split_heads(attention, attention.v_proj.weight, 0))
    return attention.o_proj(values.flatten(2) + attention.v_proj.bias)


def _add_image_to_token_attention(
    attention: Any,
    tokens_with_pe: PromptTokens,
    tokens: PromptTokens,
    image_with_pe: ImageTokens,
    image_tokens: ImageTokens,
) -> ImageTokens:
    """Return `image_tokens` plus their attention to the prompt tokens, without projecting the image tokens."""
    keys = _split_heads(attention, attention.k_proj(tokens_with_pe), -1) * attention.scaling
    # The query projection is folded into the keys, and the output projection into the values.
    folded_keys = torch.einsum("pthd,hdc->pthc", keys, _split_heads(attention, attention.q_proj.weight, 0))
    bias = (keys * _split_heads(attention, attention.q_proj.bias, 0)).sum(-1)  # (prompt, token, head)
    scores = torch.baddbmm(bias.flatten(1)[..., None], folded_keys.flatten(1, 2), image_with_pe.mT)
    weights = scores.unflatten(1, bias.shape[1:]).softmax(1).flatten(1, 2)  # (prompt, token × head, pixel)
    values = _split_heads(attention, attention.v_proj(tokens), -1)
    values = torch.einsum("pthd,chd->pthc", values, _split_heads(attention, attention.o_proj.weight, 1))
    # The weights of a head sum to 1, so the output bias can be distributed over the values.
    values = values + attention.o_proj.bias / attention.num_attention_heads
    return torch.baddbmm(image_tokens, weights.mT, values.flatten(1, 2))
