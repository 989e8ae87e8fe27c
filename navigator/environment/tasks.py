"""The tasks R2R, R4R and REVERIE: how their splits are read, their step limits and their metrics."""

import logging
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path

from gsvln.navigator.data.annotations import FORMAT_HINT, find_split_file, read_episodes, read_scan_ids
from gsvln.navigator.data.episodes import Episode, has_ground_truth
from gsvln.navigator.data.r4r import join_paths
from gsvln.shared.data import DataDirectory
from gsvln.shared.errors import UserError

log = logging.getLogger(__name__)

Scans = Collection[str] | None
"""The scans whose episodes are to be read, or None for all."""


class MissingSplit(UserError):
    """The error that a task's reader raises if the data directory lacks the requested split."""


def read_annotations(data: DataDirectory, task: "Task", split: str, scans: Scans) -> list[Episode]:
    """Read the episodes in `scans` from the file `<task.dataset>_<split>.json` in `data`."""
    path = find_split_file(data, task.dataset, split)
    if path is None:
        raise _make_missing_split_error(data, task, split, f"{task.dataset}'s files")
    return read_episodes(path, data, task.has_objects, scans, role="split")


def read_r4r(data: DataDirectory, task: "Task", split: str, scans: Scans) -> list[Episode]:
    """Read R4R's `split` as `read_annotations` does, or generate it from R2R's if `data` has no file of it."""
    if find_split_file(data, task.dataset, split):
        return read_annotations(data, task, split, scans)
    if split == "test" or not find_split_file(data, "R2R", split):
        raise _make_missing_split_error(data, task, split, "R2R's files, from which R4R is made,")
    log.info("Generating R4R's %s from R2R's. Its ids differ from those of other copies of R4R.", split)
    return join_paths(load_split(data, TASKS["r2r"], split, scans), data)


@dataclass(frozen=True)
class Task:
    """The definition of a task. One navigator and one trainer serve all tasks."""

    dataset: str
    best_by: str  # the validation metric that selects the best checkpoint
    read_split: Callable[[DataDirectory, "Task", str, Scans], list[Episode]] = read_annotations
    max_decisions: int = 15  # the step limit
    follows_path: bool = False  # Path fidelity is scored, so nodes may be revisited and there is no final backtrack.
    has_objects: bool = False  # whether the agent must also select a target object
    reported: tuple[str, ...] = ("tl", "ne", "sr", "spl")  # the metrics in the tables of the task's papers


TASKS = {
    "r2r": Task("R2R", "spl"),
    "r4r": Task(
        "R4R", "sdtw", read_r4r, max_decisions=30, follows_path=True, reported=("ne", "sr", "cls", "ndtw", "sdtw")
    ),
    "reverie": Task("REVERIE", "rgspl", has_objects=True, reported=("osr", "sr", "spl", "rgs", "rgspl")),
}


def load_split(data: DataDirectory, task: Task, split: str, scans: Scans = None) -> list[Episode]:
    """Load the episodes of a split, and validate that they can be scored.

    Args:
        data: The data directory with the graphs and annotations.
        task: The task, whose reader is used.
        split: The name of the split, such as "val_unseen".
        scans: The scans to load, or None for all.
    """
    episodes = task.read_split(data, task, split, scans)
    _validate_scorable(episodes, find_split_file(data, task.dataset, split) or f"{task.dataset}'s {split}", task)
    return episodes


def load_episodes(path: Path, data: DataDirectory, task: Task) -> list[Episode]:
    """Load the user's custom episodes of `task` from the file at `path`, on the graphs in `data`."""
    episodes = read_episodes(path, data, task.has_objects, role="custom")
    _validate_scorable(episodes, path, task)
    return episodes


def list_split_scans(data: DataDirectory, split: str) -> list[str]:
    """Return the sorted ids of the scans that occur in `split`, in the file of any task in `data`."""
    paths = [find_split_file(data, task.dataset, split) for task in TASKS.values()]
    return sorted({scan for path in paths if path for scan in read_scan_ids(path)})


def _make_missing_split_error(data: DataDirectory, task: Task, split: str, source: str) -> MissingSplit:
    return MissingSplit(
        f"{data.annotations(task.dataset)} has no {task.dataset}_{split}.json. Put {source} there (docs/data.md lists "
        "the sources), or name their directory with --annotations-dir. `make demo` generates a small data set."
    )


def _check_round_trips(episodes: list[Episode], source: Path | str) -> None:
    """Reject a file of round trips, on which the goal-based metrics reward standing still. R4R's files have a few."""
    round_trip_ids = [
        episode.id for episode in episodes if len(episode.path) > 1 and episode.path[0] == episode.path[-1]
    ]
    if not round_trip_ids:
        return
    description = (
        f"{source}: {len(round_trip_ids)} of {len(episodes)} episodes, such as {round_trip_ids[0]}, end at their "
        "start, so standing still counts as a success"
    )
    if 2 * len(round_trip_ids) > len(episodes):
        raise UserError(
            f"{description}. gsvln does not support R2R-Back. Use paths that end elsewhere, or the task r4r, whose "
            "metrics compare the whole path."
        )
    log.warning("%s there. Compare nDTW and CLS on such paths.", description)


def _validate_scorable(episodes: list[Episode], source: Path | str, task: Task) -> None:
    """Raise `UserError` if `episodes`, which were read from `source`, have duplicate ids or incomplete ground truth."""
    if not task.follows_path:
        _check_round_trips(episodes, source)
    is_labelled = has_ground_truth(episodes)
    episode_ids = set()
    for episode in episodes:
        if episode.id in episode_ids:
            raise UserError(f"{source}: the id {episode.id} appears twice. Give every record a unique path_id or id.")
        episode_ids.add(episode.id)
        if is_labelled and task.has_objects and episode.target is None:
            raise UserError(f"{source}: the record of {episode.id} has no objId. {FORMAT_HINT}")
        if is_labelled and not task.has_objects and len(episode.path) == 1:
            raise UserError(
                f"{source}: {episode.id} has only its start, as in a test split, while other episodes have paths. "
                "Put them in separate files."
            )
