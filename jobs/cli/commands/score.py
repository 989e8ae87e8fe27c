"""`gsvln score`: metrics of a predictions file."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from gsvln.jobs.cli.command import Command, JsonOutput, TaskName
from gsvln.jobs.cli.settings import Option
from gsvln.jobs.formatting import format_metrics, print_result
from gsvln.navigator.environment.tasks import TASKS
from gsvln.shared.data import DataDirectory


@dataclass(frozen=True, kw_only=True)
class Score(Command):
    """Validate and score the predictions of any agent."""

    file: Annotated[Path, Option(positional=True)]
    """A .json or .jsonl of predictions, or a directory of such files."""
    data_paths: DataDirectory = DataDirectory()
    task: TaskName = "r2r"
    split: str = "val_unseen"
    """Split that the predictions are for."""
    partial: bool = False
    """Accept predictions that cover only part of the split."""
    output_file: Annotated[Path | None, Option(key="out")] = None
    """A new file to write the same predictions to, in the leaderboard's format."""
    json: JsonOutput = False

    def run(self) -> None:
        from gsvln.navigator.evaluation.scoring import score_predictions

        task = TASKS[self.task]
        result = score_predictions(self.file, self.data_paths, task, self.split, self.partial, self.output_file)
        print_result(result, self.json, format_metrics)
