"""A forward pass for standard CLIP transformers: any image size, and one extra token per embedded region."""

from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from jaxtyping import Bool, Float
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from gsvln.preprocess.semantics.encoders.clip_config import read_clip_config
from gsvln.preprocess.semantics.interfaces import Encoder
from gsvln.shared.devices import enable_mixed_precision, select_compute_dtype
from gsvln.shared.errors import UserError
from gsvln.shared.gpu_memory import gpu_memory
from gsvln.shared.weights import Weights

CPU_BATCH_TOKENS = 700  # fits the CPU cache
MAX_GPU_BATCH_TOKENS = 60_000  # saturates a GPU
TOKEN_BYTES_PER_CHANNEL = 100  # GPU memory of a forward pass


def load_clip_encoder(weights: Weights, device: torch.device) -> "ClipEncoder":
    """Load the open_clip checkpoint `weights` onto `device`.

    The model is built from its configuration file and loaded strictly, because open_clip's factory only warns about
    missing weights or a mismatched activation function.

    Raises:
        UserError: If the checkpoint is incomplete or its vision tower is not a transformer.
    """
    import open_clip

    config = read_clip_config(weights)
    normalization = {"mean": open_clip.OPENAI_DATASET_MEAN, "std": open_clip.OPENAI_DATASET_STD}
    normalization |= config.get("preprocess_cfg", {})
    try:
        with torch.device("meta"):
            model = open_clip.CLIP(**config["model_cfg"])
        model.load_state_dict(load_file(weights.path, str(device)), assign=True)
        patch_size = model.visual.patch_size[0]
    except (RuntimeError, TypeError, AttributeError, SafetensorError) as error:
        raise UserError(
            f"{weights.path} is not a complete open_clip vision transformer. Download the model again."
        ) from error
    # The causal mask is a buffer that checkpoints omit.
    model.attn_mask = torch.full(model.attn_mask.shape, -torch.inf, device=device).triu(1)
    model.float().eval().requires_grad_(False)
    # Autocast would otherwise convert the weight matrices in every forward pass.
    for parameter in model.visual.transformer.parameters():
        if parameter.ndim == 2:
            parameter.data = parameter.data.to(select_compute_dtype(device))
    return ClipEncoder(model, patch_size, normalization, device)


class ClipEncoder(Encoder):
    """An `Encoder` that runs the layers of an `open_clip.CLIP` model with custom attention masks.

    Args:
        model: The frozen model, on `device`.
        patch_size: The side of an image patch in pixels.
        normalization: The per-channel "mean" and "std" of the model's input.
        device: The device to run on.
    """

    def __init__(self, model: Any, patch_size: int, normalization: dict[str, Any], device: torch.device) -> None:
        self.model = model
        self.patch_size = patch_size
        self.device = device
        self.mean = torch.tensor(normalization["mean"], device=device)[:, None, None]
        self.std = torch.tensor(normalization["std"], device=device)[:, None, None]
        self._tokenizer: Any = None

    def get_tokenizer(self) -> Any:
        """Return CLIP's BPE tokenizer. It is loaded on first use, because building maps does not need it."""
        import open_clip

        if self._tokenizer is None:
            self._tokenizer = open_clip.SimpleTokenizer(context_length=self.model.context_length)
        return self._tokenizer

    def embed_texts(self, texts: list[str]) -> Float[Tensor, "text feature_dim"]:
        """Embed `texts`, truncated to the context length (75 tokens for OpenAI's models)."""
        tokenizer = self.get_tokenizer()
        token_ids = tokenizer(texts).to(self.device)  # (text, context)
        end_positions = token_ids.argmax(1)  # The end-of-text token has the highest id.
        length = int(end_positions.max()) + 1  # Under the causal mask, the padding cannot affect the result.
        tokens = self.model.token_embedding(token_ids[:, :length]) + self.model.positional_embedding[:length]
        causal_mask = torch.ones(length, length, dtype=torch.bool, device=self.device).tril()
        for block in self.model.transformer.resblocks:
            tokens = _apply_block(block, tokens, causal_mask, length)
        end_tokens = tokens[torch.arange(len(token_ids)), end_positions]  # (text, width)
        embeddings = self.model.ln_final(end_tokens) @ self.model.text_projection
        return F.normalize(embeddings.float(), dim=-1)

    def embed_images(self, images: Float[Tensor, "image 3 size size"]) -> Float[Tensor, "image feature_dim"]:
        """Embed `images`, whose side may be any multiple of the patch size."""
        patch_count = self.region_grid(images.shape[-1]) ** 2
        no_regions = images.new_zeros(len(images), 0, patch_count, dtype=torch.bool)
        return self.embed_with_regions(images, no_regions)[:, 0]

    def region_grid(self, image_size: int) -> int:
        """Return the number of patches per side of an image of side `image_size`."""
        return image_size // self.patch_size

    def embed_with_regions(
        self, images: Float[Tensor, "image 3 size size"], regions: Bool[Tensor, "image region patch"]
    ) -> Float[Tensor, "image 1+region feature_dim"]:
        """Embed `images` and their `regions` in the same forward pass.

        A region is an extra class token that attends only to the region's patches. No other token attends to it, so
        the image embedding is unchanged. With average pooling, a region is instead the mean of its patches.
        """
        embeddings = images.new_zeros(len(images), 1 + regions.shape[1], self.model.visual.output_dim)
        # Batching images with similar region counts minimizes padding.
        sorted_counts, order = regions.any(2).sum(1).sort(descending=True, stable=True)
        region_counts = sorted_counts.tolist()
        batch_tokens = CPU_BATCH_TOKENS
        if images.is_cuda:
            bytes_per_token = TOKEN_BYTES_PER_CHANNEL * self.model.visual.transformer.width
            batch_tokens = gpu_memory.select_batch_size(MAX_GPU_BATCH_TOKENS, bytes_per_token)
        batch_size = max(batch_tokens // regions.shape[2], 1)
        for start in range(0, len(images), batch_size):
            rows = order[start : start + batch_size]
            region_count = region_counts[start]  # the maximum in this batch
            with enable_mixed_precision(self.device):
                batch_embeddings = self._encode_batch(images[rows], regions[rows, :region_count])
                embeddings[rows, : 1 + region_count] = batch_embeddings.float()
        return F.normalize(embeddings, dim=-1)

    def _encode_batch(
        self, images: Float[Tensor, "image 3 size size"], regions: Bool[Tensor, "image region patch"]
    ) -> Float[Tensor, "image 1+region feature_dim"]:
        """Run the vision tower, with its position embeddings interpolated to the patch grid of `images`."""
        visual = self.model.visual
        patches = visual.conv1((images - self.mean) / self.std)  # (image, width, grid, grid)
        position_embeddings = visual.positional_embedding[1:].T.unflatten(1, visual.grid_size)[None]
        position_embeddings = F.interpolate(position_embeddings, patches.shape[2:], mode="bicubic")
        patches = (patches + position_embeddings).flatten(2).mT  # (image, patch, width)
        class_token = (visual.class_embedding + visual.positional_embedding[0]).expand(len(images), 1, -1)
        tokens = visual.ln_pre(torch.cat([class_token, patches], 1))  # (image, 1 + patch, width)
        encode = _encode_with_class_tokens if visual.pool_type == "tok" else _encode_with_average_pooling
        return encode(visual, tokens, regions) @ visual.proj


def _encode_with_class_tokens(
    visual: Any, tokens: Float[Tensor, "image 1+patch width"], regions: Bool[Tensor, "image region patch"]
) -> Float[Tensor, "image 1+region width"]:
    """Run the transformer with a copy of the class token for every region, and return all class tokens."""
    region_count = regions.shape[1]
    class_count = 1 + region_count
    tokens = torch.cat([tokens[:, :1].expand(-1, region_count, -1), tokens], 1)  # (image, 1 + region + patch, width)
    token_count = tokens.shape[1]

    # Every token attends to itself. The image's tokens attend to each other, and a region's token to its patches.
    identity = torch.eye(token_count, dtype=torch.bool, device=tokens.device)
    attention_mask = identity.repeat(len(tokens), 1, 1, 1)  # (image, 1, query, key)
    attention_mask[..., 0] = True
    attention_mask[..., class_count:] = True
    attention_mask[:, 0, 1:class_count, 0] = False
    attention_mask[:, 0, 1:class_count, class_count:] = regions

    *blocks, last_block = visual.transformer.resblocks
    for block in blocks:
        tokens = _apply_block(block, tokens, attention_mask if region_count else None, token_count)
    class_tokens = _apply_block(last_block, tokens, attention_mask[:, :, :class_count], class_count)
    return visual.ln_post(class_tokens)


def _encode_with_average_pooling(
    visual: Any, tokens: Float[Tensor, "image 1+patch width"], regions: Bool[Tensor, "image region patch"]
) -> Float[Tensor, "image 1+region width"]:
    """Run the transformer, and average its output over the full image and over every region."""
    for block in visual.transformer.resblocks:
        tokens = _apply_block(block, tokens, None, tokens.shape[1])
    is_pooled = F.pad(regions, (0, 0, 1, 0), value=True)  # (image, 1 + region, patch)
    is_pooled = F.pad(is_pooled, (1, 0))  # (image, 1 + region, 1 + patch)
    is_pooled[:, 0, 0] = visual.pool_type == "avg_all"  # This pool type includes the class token.
    weights = F.normalize(is_pooled.float(), p=1, dim=-1)
    if visual.final_ln_after_pool:
        return visual.ln_post(weights @ tokens)
    return weights @ visual.ln_post(tokens)


def _apply_block(
    block: Any,
    tokens: Float[Tensor, "batch token width"],
    attention_mask: Bool[Tensor, "*#batch query token"] | None,
    query_count: int,
) -> Float[Tensor, "batch query width"]:
    """Apply a residual attention block, and compute its output for the first `query_count` tokens only."""
    attention = block.attn
    projected = F.linear(block.ln_1(tokens), attention.in_proj_weight, attention.in_proj_bias)
    pattern = "batch token (qkv head head_dim) -> qkv batch head token head_dim"
    queries, keys, values = rearrange(projected, pattern, qkv=3, head=attention.num_heads)
    attended = F.scaled_dot_product_attention(queries[:, :, :query_count], keys, values, attention_mask)
    attended = rearrange(attended, "batch head query head_dim -> batch query (head head_dim)")
    tokens = tokens[:, :query_count] + block.ls_1(attention.out_proj(attended))
    return tokens + block.ls_2(block.mlp(block.ln_2(tokens)))
