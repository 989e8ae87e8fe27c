"""`gsvln eval`: inference and metrics for a trained run."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from gsvln.jobs.cli.command import Checkpoint, Command, JsonOutput, RayAddress, TrustedPlugins, validate_trusted_plugins
from gsvln.jobs.cli.settings import Option
from gsvln.jobs.formatting import format_metrics, format_trajectories, print_result
from gsvln.navigator.data.episodes import has_ground_truth
from gsvln.navigator.evaluation.caveats import list_warnings
from gsvln.shared.data import PathOverrides
from gsvln.shared.files import read_json, validate_file_exists, validate_writable
from gsvln.shared.mattersim import create_simulator

if TYPE_CHECKING:
    from gsvln.navigator.evaluation.evaluator import Evaluator

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Eval(Command):
    """Run a trained navigator on a split, write the leaderboard file, and compute the metrics."""

    run_path: Annotated[Path, Option(key="run")] = Path("runs/r2r")
    """Run directory."""
    split: str = "val_unseen"
    """Split to evaluate on."""
    episodes_file: Annotated[Path | None, Option(key="episodes")] = None
    """A .json or .jsonl of custom instructions to evaluate instead of a split."""
    checkpoint: Checkpoint = "best"
    overrides: PathOverrides = PathOverrides()
    output_directory: Annotated[Path | None, Option(key="out")] = None
    """Directory for the leaderboard file and the metrics, by default the run's. Results of other runs are kept."""
    replay: Literal["mattersim"] | None = None
    """Also replay every trajectory in MatterSim, and fail if it disagrees."""
    address: RayAddress = None
    trust: TrustedPlugins = ()
    json: JsonOutput = False

    def __post_init__(self) -> None:
        validate_trusted_plugins(self.trust)
        if self.episodes_file:
            self.reject_settings("split", reason="with --episodes")

    def run(self) -> None:
        from gsvln.navigator.evaluation.predictions import describe_submission

        if self.replay:
            create_simulator()  # Fail before inference if MatterSim is not installed.
        evaluator = self._build_evaluator()
        result = self._evaluate_on_ray(evaluator) if self.address else evaluator.compute_result()
        is_scored = has_ground_truth(evaluator.episodes)
        if not is_scored and not self.episodes_file:
            submission = describe_submission(evaluator.predictions_path, evaluator.task)
            log.info("%s has no ground truth, so it is not scored. %s", self.split, submission)
        overlap = result["training_overlap"]
        if overlap["episodes"] or overlap["routes"] or overlap["unchecked"] or not result["training"]["finished"]:
            log.warning("%s", " ".join(list_warnings(result)))
        print_result(result, self.json, format_metrics)
        if self.episodes_file and not is_scored and not self.json:
            print(format_trajectories(read_json(evaluator.predictions_path)))
        if self.replay:
            evaluator.replay_predictions()

    def _build_evaluator(self) -> "Evaluator":
        from gsvln.navigator.evaluation.evaluator import Evaluator
        from gsvln.navigator.runs.directory import RunDirectory

        # Paths are absolute because a Ray worker has another working directory.
        output_directory = (self.output_directory or self.run_path).absolute()
        validate_writable(output_directory, "Name a directory for the results with --out.")
        if self.episodes_file:
            validate_file_exists(self.episodes_file, "--episodes")
        return Evaluator.from_run(
            RunDirectory(self.run_path.absolute(), self.trust),
            split=self.split,
            checkpoint=self.checkpoint,
            overrides=self.overrides.to_absolute(),
            output_directory=output_directory,
            episodes_file=self.episodes_file.absolute() if self.episodes_file else None,
        )

    def _evaluate_on_ray(self, evaluator: "Evaluator") -> dict[str, Any]:
        from gsvln.jobs.cluster.connect import connect_to_ray

        with connect_to_ray(self.address):
            # Ray is configured by the connection, and must not be imported before it.
            from gsvln.jobs.cluster.navigation import evaluate_remotely

            return evaluate_remotely(evaluator)
