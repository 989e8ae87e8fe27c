"""The episodes of a training job, and the checks that they are usable and contain no held-out data."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from gsvln.navigator.data.annotations import read_episodes
from gsvln.navigator.data.episodes import Episode, has_ground_truth
from gsvln.navigator.data.shards import validate_shards_exist
from gsvln.navigator.environment.tasks import Task, load_split
from gsvln.navigator.evaluation.metrics import Scorer
from gsvln.navigator.model.text import InstructionTokenizer
from gsvln.navigator.runs.directory import RunDirectory
from gsvln.navigator.runs.leakage import list_unseen_scans, validate_no_unseen_scans
from gsvln.navigator.runs.overlap import EpisodeHasher, load_training_index
from gsvln.navigator.runs.val_seen import ValSeenFilter
from gsvln.shared.data import DataDirectory
from gsvln.shared.errors import UserError
from gsvln.shared.object_coverage import validate_object_features

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainingEpisodes:
    """The annotated, synthetic and validation episodes of one task."""

    data: DataDirectory
    task: Task
    train: list[Episode]
    val_unseen: list[Episode]
    augment: list[Episode]
    augment_by_file: dict[str, list[Episode]]

    @classmethod
    def from_files(cls, data: DataDirectory, task: Task, augment_paths: Sequence[Path]) -> "TrainingEpisodes":
        """Read the splits of `task` from `data`, and synthetic episodes from `augment_paths`."""
        train = load_split(data, task, "train")
        val_unseen = load_split(data, task, "val_unseen")
        augment_by_file = {str(path): read_episodes(path, data, task.has_objects) for path in augment_paths}
        augment = [episode for path in augment_paths for episode in augment_by_file[str(path)]]
        return cls(data, task, train, val_unseen, augment, augment_by_file)

    def list_training_scans(self) -> list[str]:
        """List the scans that gradients are computed on."""
        return sorted({episode.scan for episodes in (self.train, self.augment) for episode in episodes})

    def list_scans(self) -> list[str]:
        """List the training and validation scans."""
        return sorted({*self.list_training_scans(), *(episode.scan for episode in self.val_unseen)})


def validate_inputs(
    episodes: TrainingEpisodes, maps: Path, tokenizer: InstructionTokenizer, parent: RunDirectory | None
) -> None:
    """Raise UserError for inputs that cannot be trained on, or that would invalidate the metrics.

    Args:
        episodes: The job's episodes.
        maps: The directory of the shards.
        tokenizer: The tokenizer of the text model.
        parent: The run that provides the initial weights, if any.
    """
    data = episodes.data
    training_sources = {"the train split": episodes.train, **episodes.augment_by_file}
    all_sources = training_sources | {"val_unseen": episodes.val_unseen}
    for source, source_episodes in all_sources.items():
        if not has_ground_truth(source_episodes):
            raise UserError(f"{source} holds starts but no paths, as a test split does. Training needs the paths.")
        tokenizer.validate_episodes(source_episodes, source)

    unseen_scans = list_unseen_scans(data, episodes.val_unseen)
    for source, source_episodes in training_sources.items():
        scans = {episode.scan for episode in source_episodes}
        validate_no_unseen_scans(scans, source, unseen_scans, "Remove those scans from it.")
    hasher = EpisodeHasher(data, tokenizer)
    val_seen = ValSeenFilter(data, set(data.scan_ids), hasher.normalize_instruction)
    for source, source_episodes in training_sources.items():
        val_seen.validate_disjoint(source_episodes, source)

    for source, source_episodes in all_sources.items():
        validate_shards_exist(maps, source_episodes, source)
    if episodes.task.has_objects:
        validate_object_features(maps, data, episodes.list_scans())
    if parent:
        _validate_parent_data(parent, unseen_scans, val_seen, hasher)
        parent.validate_compatible_maps(maps, episodes.list_scans())
    Scorer(data, episodes.task).validate_episodes(episodes.val_unseen)


def _validate_parent_data(
    parent: RunDirectory, unseen_scans: dict[str, set[str]], val_seen: ValSeenFilter, hasher: EpisodeHasher
) -> None:
    """Raise UserError if `parent` was trained on this job's held-out scans or episodes."""
    source = f"the training of {parent.path}"
    validate_no_unseen_scans(parent.read_metadata().seen_scans or (), source, unseen_scans, "Start from another run.")
    index = load_training_index(parent, hasher.data)
    if leaked_episodes := index.find_episodes(val_seen.list_exclusive_episodes(), hasher):
        raise UserError(
            f"{source} included {len(leaked_episodes)} episode(s) of val_seen, such as {leaked_episodes[0].id}, so "
            "val_seen's scores would not count. Start from another run."
        )
    if index.unchecked:
        log.warning(
            "%s has no complete index of its training episodes, so it cannot be fully checked for val_seen "
            "episodes. Repeating its `gsvln train` command writes the index.",
            parent.path,
        )
