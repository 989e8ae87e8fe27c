"""Times a training step of the demo's runs, and the optimizer's fraction of it."""

from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import tyro

from benchmarks.timing import Stopwatch, describe_hardware, format_markdown_table
from gsvln.jobs.calibration import embed_words
from gsvln.jobs.demo.pipeline import NAVIGATORS
from gsvln.jobs.process import prepare_process
from gsvln.navigator.config import Budget
from gsvln.navigator.runs.directory import RunDirectory
from gsvln.navigator.training.job import TrainingJob
from gsvln.shared.data import DataDirectory
from gsvln.shared.devices import select_device


def main(demo: Path = Path("out/demo"), steps: int | None = None) -> None:
    """Time the training steps of every task in the demo.

    Args:
        demo: The output directory of a finished demo. It is not modified.
        steps: The number of steps per task. The default is the demo's budget.
    """
    prepare_process(quiet=True)
    columns = {}
    for task_name, config in NAVIGATORS.items():
        job = TrainingJob(
            data=DataDirectory(demo / "data"),
            maps=demo / "maps",
            task=task_name,
            run=RunDirectory(demo),
            config=replace(config, budget=Budget(steps)) if steps else config,
            start_from=RunDirectory(demo / "runs" / "r2r") if task_name == "r4r" else None,
            embed_words=embed_words,
        )
        columns[task_name] = _time_steps(job)
    print(describe_hardware(select_device()), format_markdown_table(columns), sep="\n\n")


def _time_steps(job: TrainingJob) -> dict[str, float]:
    trainer = job.build_trainer(job.find_text_weights())
    step_count = job.config.budget.steps
    stopwatch = Stopwatch()
    timed_optimizer_step = stopwatch.time_stage("optimizer")(trainer.optimizer.step)
    with patch.object(trainer.optimizer, "step", timed_optimizer_step), stopwatch.time_stage("training"):
        for _ in range(step_count):
            trainer.train_step()
    step_ms = 1000 * stopwatch.stage_seconds["training"] / step_count
    optimizer_ms = 1000 * stopwatch.stage_seconds["optimizer"] / step_count
    return {
        "One step, ms": step_ms,
        "The optimizer, ms": optimizer_ms,
        "The optimizer's fraction, %": 100 * optimizer_ms / step_ms,
    }


if __name__ == "__main__":
    tyro.cli(main)
