"""Selects batch sizes that fit the GPU's free memory, and halves them after an out-of-memory error."""

import logging
from collections.abc import Callable

import torch

from gsvln.shared.devices import CPU_FALLBACK_HINT
from gsvln.shared.errors import UserError

log = logging.getLogger(__name__)

USABLE_MEMORY_FRACTION = 0.6  # The remainder covers estimation error and fragmentation.
MAX_HALVINGS = 9  # enough to reduce every batch size to 1


class GpuMemory:
    """Adapts batch sizes to the memory of one GPU.

    Attributes:
        halvings: Number of out-of-memory errors so far. Every batch size is halved that many times.
    """

    def __init__(self) -> None:
        self.halvings = 0

    def select_batch_size(self, max_batch_size: int, bytes_per_item: int = 0) -> int:
        """Halve `max_batch_size` until the batch fits. Halving limits the number of shapes that kernels are tuned for.

        Args:
            max_batch_size: The batch size to use if memory allows.
            bytes_per_item: Estimated GPU memory per item, or 0 to skip querying the free memory.
        """
        batch_size = max_batch_size
        if bytes_per_item:
            free_bytes = torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
            while batch_size * bytes_per_item > USABLE_MEMORY_FRACTION * free_bytes:
                batch_size //= 2
        return max(batch_size >> self.halvings, 1)

    def retry_on_oom[T](self, function: Callable[[], T]) -> T:
        """Call `function` until it does not run out of memory. Every retry halves the batch sizes permanently.

        Args:
            function: A computation that is safe to restart, and gets its batch sizes from `select_batch_size`.
        """
        while True:
            try:
                return function()
            except torch.OutOfMemoryError:
                pass  # Leaving this block releases the tensors that the traceback references.
            torch.cuda.empty_cache()
            if self.halvings == MAX_HALVINGS:
                free_gib, total_gib = (byte_count / 2**30 for byte_count in torch.cuda.mem_get_info())
                raise UserError(
                    f"the GPU runs out of memory even at batch size 1, with {free_gib:.1f} of its {total_gib:.1f} GiB "
                    f"free. Stop other processes that use it, or choose a smaller preset. {CPU_FALLBACK_HINT}"
                )
            self.halvings += 1
            log.warning("The GPU ran out of memory, so batch sizes are reduced to 1/%d.", 2**self.halvings)


gpu_memory = GpuMemory()
"""The process-wide instance, since a process uses one GPU."""
