"""Conversion between padded batches and flat (packed) lists of tokens.

On a CPU the packed list omits the padding, which would be most of the work: a node has 4 neighbours on average and 13
at most. On a GPU it keeps the padding, because the arithmetic is cheap and counting valid tokens would synchronize.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from jaxtyping import Bool, Int, Shaped
from torch import Tensor

# The CPU backend compiles a kernel for each new matrix shape, so sizes are rounded up to a few buckets.
BUCKETS_PER_DOUBLING = 8


def round_up_size(size: int) -> int:
    """Round `size` up to its bucket, which adds at most 12.5% or 4, whichever is larger."""
    granularity = max(2 ** size.bit_length() // (2 * BUCKETS_PER_DOUBLING), 4)
    return max(-(-size // granularity), 1) * granularity


@dataclass(frozen=True)
class StepIndex:
    """The episode and the step of each row, in a batch that covers a range of consecutive steps."""

    episodes: Int[Tensor, " row"]
    steps: Int[Tensor, " row"]  # relative to the first step of the range
    episode_count: int
    step_count: int

    def to_grid(self, row_values: Shaped[Tensor, "row *dims"]) -> Shaped[Tensor, "step episode *dims"]:
        """Scatter `row_values` by step and episode, with zeros where an episode has ended."""
        return _scatter_padded(row_values, self._grid_indices, (self.step_count, self.episode_count))

    def from_grid(self, grid: Shaped[Tensor, "step episode *dims"]) -> Shaped[Tensor, "row *dims"]:
        """Gather each row's entry of `grid`."""
        return grid.flatten(0, 1).index_select(0, self._grid_indices)

    @cached_property
    def _grid_indices(self) -> Int[Tensor, " row"]:
        return self.steps * self.episode_count + self.episodes


class Packing:
    """Converts tokens between a packed list, a layout padded by row, and a layout padded by episode.

    Args:
        valid: The mask of the entries that are not padding.
        step_index: The episode and step of each row.
    """

    def __init__(self, valid: Bool[Tensor, "row column"], step_index: StepIndex) -> None:
        self.valid = valid
        self.step_index = step_index
        self._keeps_padding = valid.is_cuda
        if self._keeps_padding:
            self._flat_indices = torch.arange(valid.numel(), device=valid.device)
        else:
            token_count = round_up_size(int(valid.sum()))
            self._flat_indices = valid.flatten().argsort(descending=True, stable=True)[:token_count]
        self.rows = self._flat_indices // valid.shape[1]

    @cached_property
    def columns(self) -> Int[Tensor, " token"]:
        """Return the column of each token."""
        return self._flat_indices % self.valid.shape[1]

    @cached_property
    def episodes(self) -> Int[Tensor, " token"]:
        """Return the episode of each token."""
        return self.each(self.step_index.episodes)

    @cached_property
    def first_tokens(self) -> Int[Tensor, " row"]:
        """Return the token index of each row's first column, which must be valid."""
        if self._keeps_padding:
            return self._flat_indices[:: self.valid.shape[1]]
        counts = self.valid.sum(1)
        return counts.cumsum(0) - counts

    def from_rows(self, padded: Shaped[Tensor, "row column *dims"]) -> Shaped[Tensor, "token *dims"]:
        """Pack a tensor that is `padded` by row."""
        flat = padded.flatten(0, 1)
        return flat if self._keeps_padding else flat.index_select(0, self._flat_indices)

    def to_rows(self, packed: Shaped[Tensor, "token *dims"]) -> Shaped[Tensor, "row column *dims"]:
        """Unpack `packed` by row. Entries outside `valid` are unspecified."""
        if self._keeps_padding:
            return packed.unflatten(0, self.valid.shape)
        return _scatter_padded(packed, self._flat_indices, self.valid.shape)

    def from_episodes(self, padded: Shaped[Tensor, "episode position *dims"]) -> Shaped[Tensor, "token *dims"]:
        """Pack a tensor that is `padded` by episode, as `to_episodes` returns it."""
        flat_indices, _ = self._episode_layout
        return padded.flatten(0, 1).index_select(0, flat_indices)

    def to_episodes(self, packed: Shaped[Tensor, "token *dims"]) -> Shaped[Tensor, "episode position *dims"]:
        """Unpack `packed` by episode, so that all steps of an episode can attend to its instruction at once."""
        flat_indices, length = self._episode_layout
        return _scatter_padded(packed, flat_indices, (self.step_index.episode_count, length))

    def each(self, row_values: Shaped[Tensor, "row *dims"]) -> Shaped[Tensor, "token *dims"]:
        """Broadcast `row_values` to the tokens: each token gets the value of its row."""
        return row_values.index_select(0, self.rows)

    @cached_property
    def _episode_layout(self) -> tuple[Int[Tensor, " token"], int]:
        """Return each token's flat index in the layout padded by episode, and that layout's length."""
        if self._keeps_padding:
            column_count = self.valid.shape[1]
            length = self.step_index.step_count * column_count
            positions = self.each(self.step_index.steps) * column_count + self.columns
            return self.episodes * length + positions, length
        sorted_episodes, order = self.episodes.sort(stable=True)
        positions = torch.arange(len(order)) - torch.searchsorted(sorted_episodes, sorted_episodes)
        length = round_up_size(int(positions.max()) + 1)
        return torch.empty_like(order).scatter_(0, order, sorted_episodes * length + positions), length


def _scatter_padded(
    packed: Shaped[Tensor, "token *dims"], flat_indices: Int[Tensor, " token"], shape: tuple[int, ...]
) -> Shaped[Tensor, "row column *dims"]:
    """Write `packed` at `flat_indices` of a zero tensor whose two leading axes are `shape`."""
    padded = packed.new_zeros(shape[0] * shape[1], *packed.shape[1:])
    return padded.index_copy_(0, flat_indices, packed).unflatten(0, shape)
