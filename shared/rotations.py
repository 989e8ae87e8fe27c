"""Differentiable conversions between wxyz quaternions and rotation matrices."""

from itertools import chain

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor


def to_rotation_matrices(quaternions: Float[Tensor, "gaussian 4"]) -> Float[Tensor, "gaussian 3 3"]:
    """Convert wxyz `quaternions` of any norm to rotation matrices."""
    w, x, y, z = F.normalize(quaternions).unbind(-1)
    rows = [
        [0.5 - y * y - z * z, x * y - w * z, x * z + w * y],
        [x * y + w * z, 0.5 - x * x - z * z, y * z - w * x],
        [x * z - w * y, y * z + w * x, 0.5 - x * x - y * y],
    ]
    return 2 * _stack_matrices(rows)


def to_quaternions(matrices: Float[Tensor, "gaussian 3 3"]) -> Float[Tensor, "gaussian 4"]:
    """Convert rotation `matrices` to unit wxyz quaternions."""
    (xx, xy, xz), (yx, yy, yz), (zx, zy, zz) = (row.unbind(-1) for row in matrices.unbind(1))
    # Row i of 4·q·qᵀ is q scaled by 4·qᵢ, so the row with the largest diagonal entry is the best conditioned.
    outer_products = _stack_matrices(
        [
            [1 + xx + yy + zz, zy - yz, xz - zx, yx - xy],
            [zy - yz, 1 + xx - yy - zz, xy + yx, xz + zx],
            [xz - zx, xy + yx, 1 - xx + yy - zz, yz + zy],
            [yx - xy, xz + zx, yz + zy, 1 - xx - yy + zz],
        ]
    )
    best_rows = outer_products.diagonal(dim1=1, dim2=2).argmax(-1)
    return F.normalize(outer_products.take_along_dim(best_rows[:, None, None], 1)[:, 0])


def _stack_matrices(rows: list[list[Float[Tensor, " gaussian"]]]) -> Float[Tensor, "gaussian size size"]:
    """Assemble a batch of square matrices from `rows` of batched entries."""
    return torch.stack(list(chain.from_iterable(rows)), -1).view(-1, len(rows), len(rows))
