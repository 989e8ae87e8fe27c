"""Evaluates a checkpoint on a split: inference, metrics, and the result files."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from gsvln.navigator.data.episodes import Episode, has_ground_truth
from gsvln.navigator.data.shards import validate_shards_exist
from gsvln.navigator.environment.tasks import Task, load_episodes, load_split
from gsvln.navigator.evaluation.inference import trace_trajectories
from gsvln.navigator.evaluation.metrics import NOT_SCORED, Scorer
from gsvln.navigator.evaluation.predictions import Trajectory, read_predictions, write_predictions
from gsvln.navigator.evaluation.replay import replay_in_mattersim
from gsvln.navigator.evaluation.result_cache import ResultStore
from gsvln.navigator.evaluation.result_names import name_file_result, name_split_result
from gsvln.navigator.evaluation.tracing import StepTrace
from gsvln.navigator.model.text import InstructionTokenizer
from gsvln.navigator.runs.directory import RunDirectory
from gsvln.navigator.runs.fingerprints import hash_split
from gsvln.navigator.runs.leakage import UNSEEN_SPLITS
from gsvln.navigator.runs.overlap import measure_overlap
from gsvln.navigator.runs.provenance import describe_progress, describe_selection
from gsvln.shared.data import DataDirectory, PathOverrides
from gsvln.shared.devices import describe_device, select_device
from gsvln.shared.errors import UserError
from gsvln.shared.files import hash_file, is_writable, read_json
from gsvln.shared.graphs import Graph
from gsvln.shared.object_coverage import validate_object_features
from gsvln.shared.store.directory import get_shard_path
from gsvln.shared.version import get_code_version

log = logging.getLogger(__name__)

NO_OVERRIDES = PathOverrides()

TracedTrajectories = list[tuple[Trajectory, list[StepTrace]]]


@dataclass(frozen=True, kw_only=True)
class Evaluator:
    """One checkpoint with validated episodes to evaluate it on. Create it with `from_run`."""

    run: RunDirectory
    checkpoint: str
    task: Task
    split: str  # or the name of the episodes file
    episodes: list[Episode]
    episodes_file: Path | None
    data: DataDirectory
    maps: Path
    graphs: list[Graph]
    scorer: Scorer | None  # None without ground truth, as in a test split
    store: ResultStore
    name: str  # the stem of the result files

    @classmethod
    def from_run(
        cls,
        run: RunDirectory,
        split: str = "val_unseen",
        checkpoint: str = "best",
        overrides: PathOverrides = NO_OVERRIDES,
        output_directory: Path | None = None,
        episodes_file: Path | None = None,
    ) -> "Evaluator":
        """Read, validate and fingerprint the inputs of an evaluation.

        Args:
            run: The trained run.
            split: The name of the split.
            checkpoint: "best" or "last".
            overrides: The data and map directories, if not those of training.
            output_directory: The directory for the result files. By default the run's.
            episodes_file: Custom episodes to evaluate in place of the split.
        """
        if split == "run":
            raise UserError("--split cannot be run, because its predictions would replace run.json. Rename the split.")
        task = run.read_metadata().task
        plugins = run.list_model_plugins()
        run.validate_plugins(plugins)
        run = replace(run, trusted=plugins)  # A cluster node may not have this account's trust records.
        data, maps = run.resolve_paths(overrides)
        checkpoint_path = run.find_checkpoint(checkpoint)
        log.info("%s: reading the data in %s and the maps in %s.", run.path, data, maps)
        if episodes_file:
            split = episodes_file.name
            episodes = load_episodes(episodes_file, data, task)
        else:
            episodes = load_split(data, task, split)
        scans = sorted({episode.scan for episode in episodes})
        graphs = [data.graph(scan) for scan in scans]

        _validate_unseen_scans(run, split, scans)
        InstructionTokenizer(run.text_directory).validate_episodes(episodes, split)
        scorer = Scorer(data, task) if has_ground_truth(episodes) else None
        if scorer:
            scorer.validate_episodes(episodes)
        validate_shards_exist(maps, episodes, str(episodes_file or split))
        run.validate_compatible_maps(maps, scans)
        if task.has_objects:
            validate_object_features(maps, data, scans)

        inputs = hash_split(episodes, data, maps, run.list_records())
        made_by = {"checkpoint_sha256": hash_file(checkpoint_path), "inputs": inputs, "code": get_code_version()}
        if plugins:
            made_by["plugins"] = {path: run.read_metadata().plugins[path] for path in plugins}
        store = ResultStore(output_directory or run.path, run.path, made_by)
        if episodes_file:
            name = name_file_result(episodes_file, checkpoint, inputs)
        else:
            name = name_split_result(run, split, checkpoint, (data, maps), store)
        return cls(
            run=run,
            checkpoint=checkpoint,
            task=task,
            split=split,
            episodes=episodes,
            episodes_file=episodes_file,
            data=data,
            maps=maps,
            graphs=graphs,
            scorer=scorer,
            store=store,
            name=name,
        )

    @property
    def output_directory(self) -> Path:
        """The directory of the result files."""
        return self.store.directory

    @property
    def made_by(self) -> dict[str, Any]:
        """The fingerprints of the checkpoint, the inputs and the code."""
        return self.store.made_by

    @property
    def inputs(self) -> dict[str, str]:
        """The fingerprints of the episodes, graphs, maps and boxes."""
        return self.made_by["inputs"]

    @property
    def predictions_path(self) -> Path:
        """The path of the leaderboard file, which depends on the other results in the output directory."""
        return self.store.get_predictions_path(self.name)

    @cached_property
    def provenance(self) -> dict[str, Any]:
        """The result's entries on checkpoint selection, training progress and overlap with training data."""
        return {
            "episodes": len(self.episodes),
            "selection": describe_selection(self.run, self.checkpoint, self.split, self.episodes),
            "training": describe_progress(self.run),
            "training_overlap": measure_overlap(self.run, self.episodes, self.data),
        }

    def compute_result(self) -> dict[str, Any]:
        """Run inference, write the result files, and return the content of the metrics file."""
        return self.evaluate(())[0]

    def evaluate(self, traced_ids: Collection[str]) -> tuple[dict[str, Any], list[Trajectory], TracedTrajectories]:
        """Run inference, and write the result files unless the output directory is read-only.

        Args:
            traced_ids: The ids of the episodes whose steps to return with attributions.

        Returns:
            The content of the metrics file, all trajectories, and the traced trajectories with their steps.
        """
        log.info("Evaluating on %s.", describe_device(select_device(), torch.float32))
        navigator = self.run.load_navigator(self.checkpoint, self.graphs, self.maps)
        _ = self.provenance  # Read it before the check below, so that it describes the loaded weights.
        checkpoint_path = self.run.find_checkpoint(self.checkpoint)
        if hash_file(checkpoint_path) != self.made_by["checkpoint_sha256"]:
            raise UserError(
                f"{checkpoint_path} was replaced during this command, probably by training. Repeat the command."
            )
        trajectories = []
        traced_trajectories = []
        rollouts = trace_trajectories(navigator, self.episodes, bool(traced_ids))
        for trajectory, steps in tqdm(rollouts, self.split, len(self.episodes), unit="episode"):
            trajectories.append(trajectory)
            if trajectory.episode.id in traced_ids:
                traced_trajectories.append((trajectory, steps))
        return self._save_result(trajectories), trajectories, traced_trajectories

    def classify_outcome(self, trajectory: Trajectory) -> str:
        """Classify `trajectory` as a success or by its type of failure."""
        return self.scorer.classify_outcome(trajectory) if self.scorer else NOT_SCORED

    def load_cached_result(self) -> dict[str, Any] | None:
        """Return the stored result if its checkpoint, inputs, code and predictions are unchanged."""
        result = self.store.load_cached_result(self.name)
        return result | self.provenance if result else None

    def get_trajectories(self) -> list[Trajectory]:
        """Return the trajectories in order of episode id, running inference unless they are cached."""
        trajectories = self.read_trajectories() if self.load_cached_result() else self.evaluate(())[1]
        return sorted(trajectories, key=lambda trajectory: trajectory.episode.id)

    def read_trajectories(self) -> list[Trajectory]:
        """Read the trajectories in the leaderboard file."""
        return read_predictions(self.predictions_path, self.episodes, self.data, self.task)

    def replay_predictions(self) -> None:
        """Step through the leaderboard file in MatterSim, and raise UserError if the simulators disagree."""
        errors = replay_in_mattersim(read_json(self.predictions_path), self.episodes, self.data)
        for error in errors:
            log.error("%s.", error)
        if errors:
            raise UserError(f"MatterSim disagrees with {self.predictions_path} in the {len(errors)} case(s) above.")
        log.info("MatterSim agrees with all %d trajectories.", len(self.episodes))

    def list_input_files(self) -> list[Path]:
        """List a sample of the files that a remote worker must be able to read."""
        paths = [self.run.find_checkpoint(self.checkpoint), get_shard_path(self.maps, self.graphs[0].scan)]
        return [*paths, self.episodes_file] if self.episodes_file else paths

    def _save_result(self, trajectories: list[Trajectory]) -> dict[str, Any]:
        def write_and_score(path: Path) -> dict[str, Any]:
            # Score the file as it is read back, which is what a leaderboard would score.
            write_predictions(path, trajectories, self.data, self.task)
            return self._build_result(read_predictions(path, self.episodes, self.data, self.task))

        if not is_writable(self.output_directory):
            return self._build_result(trajectories)
        return self.store.save_result(self.name, write_and_score)

    def _build_result(self, trajectories: list[Trajectory]) -> dict[str, Any]:
        metrics = self.scorer.compute_metrics(trajectories) if self.scorer else {"episodes": len(trajectories)}
        return {
            **metrics,
            "synthetic_instructions": self.run.read_metadata().inputs.synthetic_instructions,
            **self.provenance,
            **self.made_by,
            "data": str(self.data),
            "maps": str(self.maps),
        }


def _validate_unseen_scans(run: RunDirectory, split: str, scans: Sequence[str]) -> None:
    """Raise UserError if `split` is named as unseen but one of its `scans` is a training scan of `run`."""
    leaked_scans = sorted(set(scans).intersection(run.read_metadata().seen_scans or ()))
    if split in UNSEEN_SPLITS and leaked_scans:
        raise UserError(
            f"this {split} visits {leaked_scans[0]}, which {run.path} was trained in, so its scores would "
            "not count. Remove that scan from the split, or give the split another name."
        )
