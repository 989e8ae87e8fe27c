"""Trains every condition with every seed, one core per run, and compares them. Other flags go to `gsvln train`."""

import argparse
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import numpy as np

from benchmarks.buildings.annotations import read_building
from benchmarks.buildings.error_analysis import compute_outcome_rates, run_instruction_probes
from benchmarks.buildings.shards import write_building_maps
from benchmarks.buildings.tuning import write_tuning_data
from benchmarks.captions.runs import train_and_evaluate
from benchmarks.captions.shards import write_caption_maps
from benchmarks.timing import format_markdown_table
from gsvln.jobs.paths import expand_user_path
from gsvln.navigator.environment.tasks import TASKS
from gsvln.navigator.evaluation.bootstrap import Scores, compute_interval
from gsvln.navigator.evaluation.evaluator import Evaluator
from gsvln.navigator.evaluation.metrics import Scorer
from gsvln.navigator.runs.checkpoints import read_state
from gsvln.navigator.runs.directory import RunDirectory
from gsvln.shared.data import DataDirectory


@dataclass(frozen=True)
class Condition:
    """One row of the ablation."""

    shard_variant: str  # a key of `shards.SHARD_VARIANTS`
    uses_map: bool = True


CONDITIONS = {
    "blind": Condition("map-only", uses_map=False),
    "no-map": Condition("map", uses_map=False),
    "map": Condition("map"),
    "map-only": Condition("map-only"),
    "shuffled": Condition("shuffled"),
    "noisy": Condition("noisy"),
}
TREATMENT_CONTROL_PAIRS = (("map", "no-map"), ("map", "shuffled"), ("noisy", "no-map"), ("map-only", "blind"))
METRICS = ("sr", "spl", "osr", "rgs")


@dataclass(frozen=True)
class BuildingsBenchmark:
    """The settings of one ablation, which `main` describes."""

    data: DataDirectory
    output_directory: Path
    caption_maps_directory: Path
    maps_directory: Path
    task_name: str
    conditions: list[str]
    seed_count: int
    minutes: float
    is_tuning: bool
    train_flags: list[str]

    def run_benchmark(self) -> None:
        """Write the missing shards, train the unfinished runs, and print the tables."""
        write_caption_maps(self.data, self.caption_maps_directory)
        for variant in dict.fromkeys(CONDITIONS[condition].shard_variant for condition in self.conditions):
            write_building_maps(self.data, self.caption_maps_directory, self.maps_directory / variant, variant)
        training_data = write_tuning_data(self.data, self.output_directory / "data") if self.is_tuning else self.data
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as executor:
            futures = [
                executor.submit(self._train_run, training_data, condition, seed)
                for seed, condition in product(range(self.seed_count), self.conditions)
            ]
            try:
                for future in futures:
                    future.result()
            finally:
                executor.shutdown(cancel_futures=True)  # After a failure or an interrupt, start no further run.

        split = "eight held-out training scans" if self.is_tuning else "val_unseen"
        dataset = TASKS[self.task_name].dataset
        print(f"ORACLE PERCEPTION: annotated boxes and labels replace SAM and CLIP. {dataset}, {split}.")
        print(f"\n{self._format_scores()}")
        if self.task_name == "r2r":
            print(f"\n{self._format_error_analysis()}")

    def _get_run(self, condition: str, seed: int) -> RunDirectory:
        return RunDirectory(self.output_directory / condition / str(seed))

    def _train_run(self, data: DataDirectory, condition: str, seed: int) -> None:
        # The only validation is at the last step, so no checkpoint is selected on the evaluation split.
        flags = [f"--train.seed={seed}", "--train.validations=1", *self.train_flags]
        if not CONDITIONS[condition].uses_map:
            flags.append("--model.levels")
        maps_directory = self.maps_directory / CONDITIONS[condition].shard_variant
        run_directory = self._get_run(condition, seed).path
        log_path = run_directory.with_suffix(".log")
        log_path.parent.mkdir(parents=True, exist_ok=True)
        print(f"Training {run_directory}. See {log_path}.", file=sys.stderr)
        with log_path.open("a") as log_file:
            options = {"env": os.environ | {"OMP_NUM_THREADS": "1"}, "stdout": log_file, "stderr": log_file}
            train_and_evaluate(data.data, maps_directory, run_directory, self.task_name, self.minutes, flags, **options)

    def _score_condition(self, condition: str) -> tuple[list[str], dict[str, Scores]]:
        """Return every episode's scan, and the (seed, episode) scores by metric. Episodes are sorted by id."""
        seed_scores = []
        for seed in range(self.seed_count):
            evaluator = Evaluator.from_run(self._get_run(condition, seed))
            trajectories = evaluator.get_trajectories()
            seed_scores.append(Scorer(evaluator.data, evaluator.task).score_episodes(trajectories))
        scans = [trajectory.episode.scan for trajectory in trajectories]
        metrics = [metric for metric in METRICS if metric in seed_scores[0]]
        return scans, {metric.upper(): np.stack([scores[metric] for scores in seed_scores]) for metric in metrics}

    def _format_scores(self) -> str:
        """Format the conditions' means and their paired differences, with bootstrap intervals."""
        condition_scores = {}
        rows = {}
        for condition in self.conditions:
            scans, condition_scores[condition] = self._score_condition(condition)
            row = {metric: format_interval(scans, scores) for metric, scores in condition_scores[condition].items()}
            checkpoints = [self._get_run(condition, seed).find_checkpoint("last") for seed in range(self.seed_count)]
            row["Steps"] = f"{np.mean([read_state(path)['step'] for path in checkpoints]):.0f}"
            rows[f"`{condition}`"] = row
        for treatment, control in TREATMENT_CONTROL_PAIRS:
            if treatment in condition_scores and control in condition_scores:
                rows[f"`{treatment}` − `{control}`"] = {
                    metric: format_interval(scans, scores, condition_scores[control][metric])
                    for metric, scores in condition_scores[treatment].items()
                }
        headers = next(iter(rows.values()))
        columns = {header: {label: row.get(header, "") for label, row in rows.items()} for header in headers}
        return format_markdown_table(columns)

    def _format_error_analysis(self) -> str:
        """Format the outcomes and instruction probes of the first seed of `no-map` and `map`."""
        columns = {}
        for condition in ("no-map", "map"):
            if condition not in self.conditions:
                continue
            evaluator = Evaluator.from_run(self._get_run(condition, 0))
            buildings = {graph.scan: read_building(self.data, graph.scan) for graph in evaluator.graphs}
            navigator = evaluator.run.load_navigator("best", evaluator.graphs, evaluator.maps)
            scorer = Scorer(self.data, evaluator.task)
            results = compute_outcome_rates(evaluator.get_trajectories(), buildings)
            results |= run_instruction_probes(navigator, evaluator.episodes, scorer, buildings)
            columns[f"`{condition}`"] = results
        return format_markdown_table(columns)


def format_interval(scans: list[str], scores: Scores, control_scores: Scores | None = None) -> str:
    """Format the mean of `scores`, minus that of any `control_scores`, with its 95% interval over `scans` and seeds."""
    low, high = compute_interval(scans, scores, control_scores)
    if control_scores is None:
        return f"{scores.mean():.1f} ({low:.1f} to {high:.1f})"
    return f"{scores.mean() - control_scores.mean():+.1f} ({low:+.1f} to {high:+.1f})"


def main() -> None:
    """Run the ablation that the command line describes."""
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    path_flags = {
        "--data": "directory with connectivity/, annotations/, buildings/, captions/ and objects/",
        "--out": "output directory for the runs",
        "--captions": "directory for the caption benchmark's shards",
        "--maps": "directory for this benchmark's shards",
    }
    for flag, help_text in path_flags.items():
        parser.add_argument(flag, type=expand_user_path, required=True, help=help_text)
    parser.add_argument("--task", choices=TASKS, default="r2r")
    parser.add_argument("--arms", choices=CONDITIONS, nargs="+", default=list(CONDITIONS), help="the conditions")
    parser.add_argument("--seeds", type=int, default=3, help="the number of seeds per condition")
    parser.add_argument("--minutes", type=float, default=15, help="the training budget per run")
    parser.add_argument("--tune", action="store_true", help="evaluate on eight held-out training scans")
    arguments, train_flags = parser.parse_known_args()
    benchmark = BuildingsBenchmark(
        data=DataDirectory(arguments.data),
        output_directory=arguments.out,
        caption_maps_directory=arguments.captions,
        maps_directory=arguments.maps,
        task_name=arguments.task,
        conditions=arguments.arms,
        seed_count=arguments.seeds,
        minutes=arguments.minutes,
        is_tuning=arguments.tune,
        train_flags=train_flags,
    )
    benchmark.run_benchmark()


if __name__ == "__main__":
    main()
