"""A stopwatch for named stages, and Markdown tables of results."""

import platform
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from gsvln.shared.devices import describe_device

STAGE_NAMES = {"seed": "initialize", "fit": "optimize"}  # The builder names these stages after their config sections.


class Stopwatch:
    """Accumulates the wall-clock time of named stages, including the GPU kernels that they launch."""

    def __init__(self) -> None:
        self.stage_seconds: dict[str, float] = defaultdict(float)

    @contextmanager
    def time_stage(self, stage: str) -> Iterator[None]:
        """Add the duration of the `with` block to the total of `stage`."""
        start_time = _read_synchronized_clock()
        yield
        self.stage_seconds[stage] += _read_synchronized_clock() - start_time

    @property
    def total_seconds(self) -> float:
        return sum(self.stage_seconds.values())

    def compute_stage_means(self, repeat_count: int = 1) -> dict[str, float]:
        """Divide the seconds of every stage by `repeat_count`, and return them by table label."""
        return {
            f"{STAGE_NAMES.get(stage, stage).capitalize()}, s": seconds / repeat_count
            for stage, seconds in self.stage_seconds.items()
        }


def describe_hardware(device: torch.device) -> str:
    """Describe `device` and the CPU model in one line."""
    return f"{describe_device(device)}, {torch.cpu.get_capabilities().get('cpu_name', platform.machine())}"


def format_markdown_table(columns: Mapping[str, Mapping[str, Any]]) -> str:
    """Format `columns`, which maps every column header to its values by row label. Missing cells are blank."""
    row_labels = dict.fromkeys(label for column in columns.values() for label in column)
    rows = [["", *columns], ["---"] * (len(columns) + 1)]
    for label in row_labels:
        rows.append([label, *(_format_cell(column.get(label, "")) for column in columns.values())])
    return "\n".join(f"| {' | '.join(cells)} |" for cells in rows)


def _format_cell(value: Any) -> str:
    if not isinstance(value, float):
        return str(value)
    decimal_count = 3 if abs(value) < 1 else 2
    return f"{value:,.{decimal_count}f}"


def _read_synchronized_clock() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()
