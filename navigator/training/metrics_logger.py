"""Logging and reading of training metrics, as TensorBoard event files."""

from pathlib import Path
from typing import Self

from tensorboard.backend.event_processing.event_accumulator import SCALARS, EventAccumulator
from torch.utils.tensorboard import SummaryWriter


class MetricsLogger:
    """A context manager that logs scalars.

    Args:
        directory: The directory of the event files.
        resume_step: The step from which training continues. Events of an interrupted run after it are purged.
        writes: Whether to log at all, which only rank 0 does.
    """

    def __init__(self, directory: Path, resume_step: int, writes: bool) -> None:
        self._directory = directory
        self._resume_step = resume_step
        self._is_enabled = writes
        self._writer: SummaryWriter | None = None

    def __enter__(self) -> Self:
        if self._is_enabled:
            self._writer = SummaryWriter(str(self._directory), purge_step=self._resume_step + 1)
        return self

    def __exit__(self, *_: object) -> None:
        if self._writer:
            self._writer.close()

    def log_scalars(self, group: str, scalars: dict[str, float], step: int) -> None:
        """Log `scalars` at `step`, under the tags `<group>/<name>`. Call this inside the `with` block."""
        if not self._is_enabled:
            return
        assert self._writer is not None, "The logger must be entered as a context manager."
        for name, value in scalars.items():
            self._writer.add_scalar(f"{group}/{name}", value, step)


def read_scalars(directory: Path) -> dict[str, list[tuple[int, float]]]:
    """Read the (step, value) pairs of each tag in `directory`. A missing directory has no tags."""
    if not directory.is_dir():
        return {}
    events = EventAccumulator(str(directory), {SCALARS: 0}).Reload()  # A size limit of 0 keeps every event.
    return {tag: [(event.step, event.value) for event in events.Scalars(tag)] for tag in events.Tags()[SCALARS]}
