"""Row-wise operations on tensors, and on nested records whose tensors share a leading batch axis.

`gather_rows` and the functions after it also accept NumPy arrays with exactly one row. The simulator is written with
them, so the same code steps a batch of episodes on a GPU and a single episode without PyTorch's overhead per operation.
"""

from collections.abc import Sequence
from dataclasses import fields, is_dataclass, replace
from typing import Any, cast

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Int, Shaped
from torch import Tensor


def select_rows[T](batch: T, rows: Int[Tensor, " selected"]) -> T:
    """Select `rows` of every tensor in `batch`, recursing into tuples and dataclasses. Other values are unchanged."""
    if isinstance(batch, Tensor):
        return cast(T, batch.index_select(0, rows))
    if isinstance(batch, tuple):
        return cast(T, tuple(select_rows(item, rows) for item in batch))
    if is_dataclass(batch) and not isinstance(batch, type):
        selected = {field.name: select_rows(getattr(batch, field.name), rows) for field in fields(batch)}
        return cast(T, replace(batch, **selected))
    return batch


def concatenate_rows[T](batches: Sequence[T]) -> T:
    """Concatenate the rows of `batches`: tensors, consecutive ranges, or dataclasses of those."""
    parts: list[Any] = list(batches)
    first = parts[0]
    if isinstance(first, Tensor):
        return cast(T, torch.cat(parts))
    if isinstance(first, range):
        return cast(T, range(first.start, parts[-1].stop))
    merged = {field.name: concatenate_rows([getattr(part, field.name) for part in parts]) for field in fields(first)}
    return replace(first, **merged)


def gather_rows(
    values: Shaped[Tensor, "row item ..."], indices: Int[Tensor, "row *selected"]
) -> Shaped[Tensor, "row ..."]:
    """Gather `values[row, indices[row]]` for each row."""
    if type(values) is np.ndarray:
        return values[0].take(indices, 0)
    item_shape = values.shape[2:]
    flat_indices = indices.reshape(len(indices), -1, *[1] * len(item_shape))  # [row selected 1 ...]
    gathered = values.gather(1, flat_indices.expand(-1, -1, *item_shape))
    return gathered.reshape(*indices.shape, *item_shape)


def scatter_rows(
    values: Shaped[Tensor, "row item ..."], indices: Int[Tensor, "row selected"], updates: Shaped[Tensor, "..."] | int
) -> Shaped[Tensor, "row item ..."]:
    """Return a copy of `values` with `values[row, indices[row]]` set to `updates`, which are broadcast."""
    if type(values) is np.ndarray:
        updated = values.copy()
        updated[0][indices] = updates
        return updated
    if isinstance(updates, int):
        return values.scatter(1, indices, updates)
    item_shape = values.shape[2:]
    indices = indices.reshape(*indices.shape, *[1] * len(item_shape)).expand(-1, -1, *item_shape)
    return values.scatter(1, indices, updates.expand_as(indices))


def resize_rows(
    values: Shaped[Tensor, "row ..."], row_shape: tuple[int, ...], fill_value: float = 0
) -> Shaped[Tensor, "row ..."]:
    """Return a contiguous copy of `values` padded with `fill_value` to `row_shape`. A tensor may also be truncated."""
    if type(values) is np.ndarray:
        resized = np.empty((1, *row_shape), values.dtype)
        resized.fill(fill_value)
        resized[tuple(map(slice, values.shape))] = values
        return resized
    padding: list[int] = []
    for size, new_size in zip(values.shape[1:], row_shape, strict=True):
        padding = [0, new_size - size, *padding]  # `F.pad` lists the last axis first.
    return F.pad(values, padding, value=fill_value).contiguous()


def find_first_true(mask: Bool[Tensor, "*batch item"]) -> Int[Tensor, "*batch"]:
    """Return the index of the first true element along the last axis of `mask`, or 0 if there is none."""
    if type(mask) is np.ndarray:
        return mask.argmax(-1)
    return mask.max(-1).indices


def get_array_module(values: Shaped[Tensor, "..."]) -> Any:
    """Return `numpy` or `torch`, whichever `values` belongs to. Its conventional name is `xp`."""
    return np if type(values) is np.ndarray else torch
