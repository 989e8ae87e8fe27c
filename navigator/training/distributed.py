"""Collective operations for data-parallel training. A single process needs no process group."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn


@dataclass(frozen=True)
class DistributedContext:
    """The rank of this process, and the world size.

    The ranks partition one global batch, so a run can resume with a different world size.
    """

    rank: int = 0
    world_size: int = 1

    @staticmethod
    def from_process_group() -> "DistributedContext":
        """Return the context of the default process group, or that of a single process if none is initialized."""
        if not dist.is_initialized():
            return DistributedContext()
        return DistributedContext(dist.get_rank(), dist.get_world_size())

    @property
    def is_main(self) -> bool:
        """Return whether this is rank 0, the only rank that writes files."""
        return self.rank == 0

    def get_local_rows(self, row_count: int) -> range:
        """Return this rank's contiguous part of `row_count` rows."""
        return range(row_count * self.rank // self.world_size, row_count * (self.rank + 1) // self.world_size)

    def gather_objects[T](self, value: T) -> list[T]:
        """Return the `value` of every rank, in rank order. This blocks until all ranks have called it."""
        values: list[Any] = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value)
        return values

    def sum_gradients(self, parameters: Sequence[nn.Parameter]) -> None:
        """Sum the gradients of `parameters` over all ranks in place.

        DistributedDataParallel expects one forward call for each backward call, but a rollout makes many.
        """
        if self.world_size == 1:
            return
        # A custom policy may use a parameter on some ranks only, and every rank must contribute the same tensors.
        is_used = torch.tensor([parameter.grad is not None for parameter in parameters], device=parameters[0].device)
        use_counts = is_used.int()
        dist.all_reduce(use_counts)
        for parameter, use_count in zip(parameters, use_counts.tolist(), strict=True):
            if use_count and parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        flat_gradients = torch.cat([gradient.flatten() for gradient in gradients])
        dist.all_reduce(flat_gradients)
        totals = flat_gradients.split([gradient.numel() for gradient in gradients])
        for gradient, total in zip(gradients, totals, strict=True):
            gradient.copy_(total.view_as(gradient))
