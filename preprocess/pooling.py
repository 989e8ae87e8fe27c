"""The last stage of map building, which pools a viewpoint's stored Gaussians into tokens (equations 9 to 11)."""

from gsvln.shared.pooling import compute_pooling_weights
from gsvln.shared.records import Gaussians, Semantics, Tokens


def pool(gaussians: Gaussians, semantics: Semantics) -> Tokens:
    """Pool `gaussians` and their instances' `semantics` into tokens, quantized as a shard stores them."""
    weighted_gaussians = compute_pooling_weights(gaussians, semantics.round_to_storage())
    return Tokens.pool(weighted_gaussians).round_to_storage()
