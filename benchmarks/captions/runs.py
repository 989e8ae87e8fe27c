"""Trains and evaluates a benchmark's run through the command line."""

import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

UNLIMITED_STEPS = 10**9


def train_and_evaluate(
    data_directory: Path,
    maps_directory: Path,
    run_directory: Path,
    task_name: str,
    minutes: float,
    train_flags: Sequence[str],
    **subprocess_options: Any,
) -> None:
    """Run `gsvln train`, then `gsvln eval`. A finished run is only evaluated.

    Args:
        data_directory: The graphs and annotations.
        maps_directory: The shards.
        run_directory: The output directory.
        task_name: A key of `TASKS`.
        minutes: The training budget.
        train_flags: Further flags of `gsvln train`, which can override the `small` preset and the budget.
        subprocess_options: Passed to `subprocess.run`.
    """
    train_arguments = [
        "train",
        f"--data={data_directory}",
        f"--maps={maps_directory}",
        f"--run={run_directory}",
        f"--task={task_name}",
        "--preset=small",
        f"--budget.minutes={minutes}",
        f"--budget.steps={UNLIMITED_STEPS}",
        *train_flags,
    ]
    for arguments in (train_arguments, ["eval", f"--run={run_directory}"]):
        subprocess.run([sys.executable, "-m", "gsvln", *arguments], check=True, **subprocess_options)
