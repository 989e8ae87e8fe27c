"""The paper's multi-layer transformer (MLT), which scores visual tokens against the instruction."""

from jaxtyping import Float
from torch import Tensor, nn

from gsvln.navigator.config import ModelConfig
from gsvln.navigator.model.attention import KeyValueCache, compute_padding_bias
from gsvln.navigator.model.packing import Packing

Packed = Float[Tensor, "token width"]
"""Embeddings in the flat layout of a `Packing`."""
Intent = Float[Tensor, "row 2*width"]
"""The progress tracker's hidden state, concatenated with the instruction context that it attends to."""
AttentionBias = Float[Tensor, "row #head #query key"]


def build_normed_linear(input_dim: int, output_dim: int) -> nn.Module:
    """Build a layer normalization followed by a linear layer from `input_dim` to `output_dim`."""
    return nn.Sequential(nn.LayerNorm(input_dim), nn.Linear(input_dim, output_dim))


class CrossModalLayer(nn.Module):
    """Cross-attention to the instruction, self-attention among a row's tokens, and a feed-forward network."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        width = config.width
        self.head_count = config.heads
        self.cross_query = build_normed_linear(width, 2 * width)
        self.cross_out = nn.Linear(width, width)
        self.self_qkv = build_normed_linear(width, 3 * width)
        self.self_out = nn.Linear(width, width)
        self.ffn = nn.Sequential(build_normed_linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))

    def forward(self, tokens: Packed, packing: Packing, bias: AttentionBias, instruction: KeyValueCache) -> Packed:
        """Update `tokens`, laid out by `packing`, from `instruction`. `bias` applies to the self-attention."""
        # Matching a token to the text is multiplicative, which residual sums learn slowly, so each token has a gain.
        queries, gains = self.cross_query(tokens).chunk(2, -1)
        text_context = packing.from_episodes(
            instruction.compute_attention(packing.to_episodes(queries))
        )  # [token width]
        tokens = tokens + self.cross_out(text_context.addcmul(text_context, gains))

        queries, keys, values = packing.to_rows(self.self_qkv(tokens)).chunk(3, -1)  # [row column width]
        attended = KeyValueCache.from_projections(keys, values, bias, self.head_count).compute_attention(queries)
        tokens = tokens + self.self_out(packing.from_rows(attended))
        return tokens + self.ffn(tokens)


class MultiLayerTransformer(nn.Module):
    """MLT([F, X]) of equations 9 to 11: FiLM conditioning on the intent, cross-modal layers and a score head.

    Args:
        config: The width and the number of heads.
        layer_count: The number of cross-modal layers, which may be 0.
        scores_only: Whether callers discard the output tokens. The final normalization then has no bias, which
            would shift all scores equally and get no gradient.
    """

    def __init__(self, config: ModelConfig, layer_count: int, scores_only: bool = False) -> None:
        super().__init__()
        self.film = nn.Linear(2 * config.width, 2 * config.width)
        self.layers = nn.ModuleList(CrossModalLayer(config) for _ in range(layer_count))
        self.norm = nn.LayerNorm(config.width, bias=not scores_only)
        self.score = nn.Linear(config.width, 1, bias=False)

    def forward(
        self,
        tokens: Packed,
        intent: Intent,
        packing: Packing,
        instruction: KeyValueCache,
        bias: AttentionBias | float = 0.0,
    ) -> tuple[Packed, Float[Tensor, " token"]]:
        """Return the encoded tokens and a score for each.

        Args:
            tokens: The visual tokens F.
            intent: The conditioning vector of each row.
            packing: The layout of `tokens`.
            instruction: The keys and values of the encoded instruction X.
            bias: An additive self-attention bias, to which the padding mask is added.
        """
        shift, gain = packing.each(self.film(intent)).chunk(2, -1)  # [token width]
        tokens = (tokens + shift).addcmul(tokens, gain)
        if self.layers:
            bias = bias + compute_padding_bias(packing.valid)
        for layer in self.layers:
            tokens = layer(tokens, packing, bias, instruction)
        tokens = self.norm(tokens)
        return tokens, self.score(tokens)[:, 0].float()
