"""Multi-head attention over keys and values that are projected once and reused."""

from dataclasses import dataclass

from einops import rearrange
from jaxtyping import Bool, Float
from torch import Tensor

MASK_BIAS = -1e4  # Finite, so that the softmax stays defined when all keys are masked.


def compute_padding_bias(valid: Bool[Tensor, "row key"]) -> Float[Tensor, "row 1 1 key"]:
    """Return the additive attention bias that masks the keys where `valid` is false."""
    return (~valid * MASK_BIAS)[:, None, None]


@dataclass(frozen=True)
class KeyValueCache:
    """Keys and values split by head, with an additive bias. The instruction's are shared by all steps and layers."""

    keys: Float[Tensor, "row head key head_dim"]
    values: Float[Tensor, "row head key head_dim"]
    bias: Float[Tensor, "row #head #query key"]

    @staticmethod
    def from_projections(
        keys: Float[Tensor, "row key width"],
        values: Float[Tensor, "row key width"],
        bias: Float[Tensor, "row #head #query key"],
        head_count: int,
    ) -> "KeyValueCache":
        """Split projected `keys` and `values` into `head_count` heads, and cast `bias` to their dtype."""
        return KeyValueCache(_split_heads(keys, head_count), _split_heads(values, head_count), bias.to(keys.dtype))

    def compute_attention(self, queries: Float[Tensor, "row query width"]) -> Float[Tensor, "row query width"]:
        """Compute scaled dot-product attention of `queries` over the cached keys and values."""
        # For so few tokens, PyTorch's fused kernel is ten times slower in bfloat16 on a CPU.
        return self.aggregate_values(self.compute_logits(queries).softmax(-1))

    def compute_logits(self, queries: Float[Tensor, "row query width"]) -> Float[Tensor, "row head query key"]:
        """Compute the scaled and biased attention logits of `queries`."""
        _, head_count, _, head_dim = self.keys.shape
        return _split_heads(queries * head_dim**-0.5, head_count) @ self.keys.mT + self.bias

    def aggregate_values(self, weights: Float[Tensor, "row head query key"]) -> Float[Tensor, "row query width"]:
        """Sum the values with attention `weights`, and concatenate the heads."""
        return rearrange(weights @ self.values, "row head query head_dim -> row query (head head_dim)")


def _split_heads(tokens: Float[Tensor, "row token width"], head_count: int) -> Float[Tensor, "row head token head_dim"]:
    return rearrange(tokens, "row token (head head_dim) -> row head token head_dim", head=head_count).contiguous()
