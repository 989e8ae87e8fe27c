"""Muon (Jordan et al., 2024): Nesterov momentum, orthogonalized by Newton-Schulz iteration.

`torch.optim.Muon` computes the same update, but one matrix at a time and always in bfloat16, which most CPUs emulate.
"""

from collections import defaultdict
from collections.abc import Iterable

import torch
from jaxtyping import Float
from torch import Tensor

from gsvln.shared.devices import select_compute_dtype

MOMENTUM = 0.95
NEWTON_SCHULZ_ITERATIONS = 5
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
ADAMW_UPDATE_RMS = 0.2  # Updates are scaled to AdamW's typical RMS, so that one learning rate serves both.


class Muon(torch.optim.Optimizer):
    """Muon with decoupled weight decay, which orthogonalizes matrices of equal shape in one batch.

    Args:
        param_groups: Groups of 2D parameters. A group's "lr" is 0 until the caller sets it.
        weight_decay: The weight decay coefficient.
        block_rows: If set, a matrix whose row count is a multiple of it is orthogonalized in blocks of this many rows.
    """

    def __init__(self, param_groups: Iterable[dict], weight_decay: float, block_rows: int | None = None) -> None:
        super().__init__(param_groups, {"lr": 0.0, "weight_decay": weight_decay, "block_rows": block_rows})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        """Update every parameter that has a gradient."""
        for group in self.param_groups:
            for block_shape, matrices in _group_by_block_shape(group["params"], group["block_rows"]).items():
                directions = self._update_momentum(matrices)
                blocks = orthogonalize_blocks(directions.view(-1, *block_shape))
                updates = blocks.float().flatten(0, 1).split([len(matrix) for matrix in matrices])
                step_size = group["lr"] * ADAMW_UPDATE_RMS * max(block_shape) ** 0.5
                torch._foreach_mul_(matrices, 1 - group["lr"] * group["weight_decay"])
                torch._foreach_add_(matrices, updates, alpha=-step_size)

    def _update_momentum(self, matrices: list[Float[Tensor, "_ column"]]) -> Float[Tensor, "row column"]:
        """Update the momentum of `matrices`, and return their Nesterov directions concatenated along the rows."""
        for matrix in matrices:
            if not self.state[matrix]:
                self.state[matrix]["momentum_buffer"] = torch.zeros_like(matrix)
        momenta = [self.state[matrix]["momentum_buffer"] for matrix in matrices]
        gradients = [matrix.grad for matrix in matrices if matrix.grad is not None]
        torch._foreach_lerp_(momenta, gradients, 1 - MOMENTUM)
        return torch.cat(gradients).lerp_(torch.cat(momenta), MOMENTUM)


def orthogonalize_blocks(blocks: Float[Tensor, "block row column"]) -> Float[Tensor, "block row column"]:
    """Bring the singular values of `blocks` near 1. Each iteration maps a singular value s to a·s + b·s³ + c·s⁵."""
    if blocks.shape[1] > blocks.shape[2]:
        return orthogonalize_blocks(blocks.mT).mT  # The Gram matrix of the shorter side is cheaper.
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    norms = torch.linalg.matrix_norm(blocks, keepdim=True).clamp(min=1e-7)
    estimate = (blocks / norms).to(select_compute_dtype(blocks.device))
    for _ in range(NEWTON_SCHULZ_ITERATIONS):
        gram = estimate @ estimate.mT  # [block row row]
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        estimate = torch.baddbmm(estimate, polynomial, estimate, beta=a)
    return estimate


def _group_by_block_shape(matrices: list[Tensor], block_rows: int | None) -> dict[tuple[int, int], list[Tensor]]:
    """Group the `matrices` that have a gradient by the shape of their blocks."""
    groups = defaultdict(list)
    for matrix in matrices:
        if matrix.grad is None:
            continue
        row_count, column_count = matrix.shape
        if block_rows and row_count % block_rows == 0:
            row_count = block_rows
        groups[row_count, column_count].append(matrix)
    return groups
