"""`gsvln compare`: paired differences between runs or groups of seeds."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Literal

from gsvln.jobs.cli.command import (
    Checkpoint,
    Command,
    JsonOutput,
    TrustedPlugins,
    split_items,
    validate_trusted_plugins,
)
from gsvln.jobs.cli.settings import Option
from gsvln.jobs.formatting import print_result
from gsvln.jobs.paths import expand_user_path
from gsvln.navigator.environment.tasks import Task
from gsvln.navigator.evaluation.metric_names import METRICS
from gsvln.navigator.evaluation.tables import FORMATS
from gsvln.shared.data import PathOverrides
from gsvln.shared.errors import UserError


@dataclass(frozen=True, kw_only=True)
class Compare(Command):
    """Compare runs, or groups of seeds, with the first on the same episodes, evaluating them if necessary."""

    runs: Annotated[tuple[str, ...], Option(positional=True)]
    """Runs or groups of seeds. A group is a directory of runs, a quoted glob pattern or comma-separated runs, after an
    optional NAME=."""
    split: Annotated[str, Option(comma_separated=True)] = "val_unseen"
    """One split, or comma-separated splits."""
    checkpoint: Checkpoint = "best"
    metrics: Annotated[str | None, Option(comma_separated=True)] = None
    """Comma-separated metrics, such as sr,spl. By default those that papers report for the task."""
    format: Literal["text", "csv", "markdown", "latex"] = "text"
    """Format of the table."""
    overrides: PathOverrides = PathOverrides()
    maps_b: Path | None = None
    """Maps of all groups except the first, if they differ from --maps."""
    trust: TrustedPlugins = ()
    json: JsonOutput = False

    def __post_init__(self) -> None:
        validate_trusted_plugins(self.trust)
        if not self.runs:
            raise UserError("RUNS must name at least one run, got none.")
        if not split_items(self.split):
            raise UserError(f"--split must name at least one split, got {self.split!r}.")
        if self.json:
            self.reject_settings("format", "metrics", reason="with --json, which prints every metric")
        if len(self.runs) == 1:
            self.reject_settings("maps_b", reason="without a second run or group")

    def run(self) -> None:
        from gsvln.navigator.evaluation.comparison import compare_groups, summarize_pair
        from gsvln.navigator.evaluation.run_groups import resolve_group

        later_overrides = replace(self.overrides, maps=self.maps_b or self.overrides.maps)
        groups = [
            resolve_group(argument, later_overrides if index else self.overrides, self.trust, expand_user_path)
            for index, argument in enumerate(self.runs)
        ]
        metrics = self._select_metrics(groups[0].runs[0].read_metadata().task)
        splits = split_items(self.split)
        result = compare_groups(groups, splits, self.checkpoint)
        if [len(group.runs) for group in groups] == [1, 1] and len(splits) == 1:
            result |= summarize_pair(result)
        print_result(result, self.json, lambda comparison: FORMATS[self.format](comparison, metrics))

    def _select_metrics(self, task: Task) -> list[str]:
        requested_metrics = split_items((self.metrics or "").lower())
        task_metrics = [name for name in METRICS if task.has_objects or not name.startswith("rgs")]
        for name in requested_metrics:
            if name not in task_metrics:
                raise UserError(f"--metrics must be among {','.join(task_metrics)}, got {name!r}.")
        return requested_metrics or list(task.reported)
