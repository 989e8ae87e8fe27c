"""Prediction files: writing the leaderboard format, and reading and validating the formats of other projects."""

import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from gsvln.navigator.data.annotation_keys import check_not_r2r_back
from gsvln.navigator.data.annotations import parse_id, parse_integer
from gsvln.navigator.data.episodes import NO_OBJECT, Episode
from gsvln.navigator.data.records import describe_missing_key, read_records
from gsvln.navigator.environment.tasks import TASKS, Task
from gsvln.shared import geometry
from gsvln.shared.data import DataDirectory
from gsvln.shared.errors import UserError
from gsvln.shared.files import read_json, write_json

OBJECT_KEYS = ("predObjId", "pred_objid")  # the leaderboard's, and DUET's
NO_OBJECT_VALUES = (None, "None")  # DUET's and NaviLLM's, and HAMT's
FORMAT_HINT = "See docs/evaluation.md for the format."
LEADERBOARDS = {
    "R2R": "R2R's leaderboard is EvalAI's challenge 97, https://eval.ai/web/challenges/challenge-page/97 "
    "(check that it still accepts submissions).",
    "REVERIE": "REVERIE's leaderboard left EvalAI in January 2026: the README of "
    "https://github.com/YuankaiQi/REVERIE says how to submit.",
}


@dataclass(frozen=True)
class Trajectory:
    """The predicted path and object of one episode."""

    episode: Episode
    path: tuple[int, ...]  # every node that the agent passed, without consecutive repeats
    object_id: int = NO_OBJECT


def write_predictions(path: Path, trajectories: Sequence[Trajectory], data: DataDirectory, task: Task) -> None:
    """Write a leaderboard file, in which every step is [viewpoint, heading, elevation].

    Args:
        path: The output file.
        trajectories: The predictions.
        data: The data directory with the scans' graphs.
        task: The task, which determines whether objects are written.
    """
    entries = []
    for trajectory in trajectories:
        graph = data.graph(trajectory.episode.scan)
        offsets_m = np.diff(graph.positions_m[list(trajectory.path)], axis=0)
        views = geometry.find_nearest_view(geometry.compute_heading(offsets_m), geometry.compute_elevation(offsets_m))
        headings = [trajectory.episode.heading, *geometry.VIEW_HEADINGS[views].tolist()]
        elevations = [0.0, *geometry.VIEW_ELEVATIONS[views].tolist()]
        steps = zip((graph.viewpoints[node] for node in trajectory.path), headings, elevations, strict=True)
        entry = {"instr_id": trajectory.episode.id, "trajectory": list(steps)}
        entries.append(entry | {"predObjId": trajectory.object_id} if task.has_objects else entry)
    write_json(path, entries, indent=None)


def describe_submission(path: Path, task: Task) -> str:
    """Return the sentences that say where to submit the prediction file at `path`."""
    if task.dataset not in LEADERBOARDS:
        return f"gsvln knows no leaderboard for {task.dataset} that takes {path}."
    return f"Submit {path} to the leaderboard. {LEADERBOARDS[task.dataset]}"


def read_predictions(
    path: Path, episodes: Sequence[Episode], data: DataDirectory, task: Task, partial: bool = False
) -> list[Trajectory]:
    """Read predicted trajectories, and reject any that no agent could have followed.

    Args:
        path: A .json file with one prediction or a list of them, a .jsonl file, or a directory of such files.
        episodes: The split that was predicted.
        data: The data directory with the scans' graphs.
        task: The split's task.
        partial: Whether episodes may be missing.
    """
    episodes_by_id = {episode.id: episode for episode in episodes}
    trajectories: dict[str, Trajectory] = {}
    files_by_id: dict[str, Path] = {}
    for file in _list_prediction_files(path):
        for entry_number, entry in enumerate(read_records(file), 1):
            location = f"{file}: entry {entry_number}"
            if not (isinstance(entry, dict) and ("instr_id" in entry or "instruction_id" in entry)):
                raise UserError(f"{location} {describe_missing_key(entry, 'instr_id')}. {FORMAT_HINT}")
            try:
                episode_id = parse_id(entry["instr_id"] if "instr_id" in entry else entry["instruction_id"])
                location = f"{file}: episode {episode_id}"
                check_not_r2r_back(tuple(entry))
                if episode_id in trajectories:
                    raise UserError(f"it appears more than once, first in {files_by_id[episode_id]}. Keep one.")
                if episode_id not in episodes_by_id:
                    raise UserError(
                        f"the split has no such instruction (its first id is {episodes[0].id}). "
                        "Check the task and the split."
                    )
                trajectories[episode_id] = _parse_trajectory(entry, episodes_by_id[episode_id], data, task)
                files_by_id[episode_id] = file
            except (UserError, ValueError) as error:
                raise UserError(f"{location}: {error}") from error
    if not trajectories:
        raise UserError(f"{path} holds no predictions: expected .json or .jsonl files with entries. {FORMAT_HINT}")
    if not partial and (missing_ids := find_missing_ids(trajectories.values(), episodes, task)):
        raise UserError(
            f"{path} lacks {len(missing_ids)} of {len(episodes_by_id)} episodes, such as {missing_ids[0]}. "
            "`gsvln score --partial` scores only those that it has."
        )
    return list(trajectories.values())


def find_missing_ids(trajectories: Iterable[Trajectory], episodes: Sequence[Episode], task: Task) -> list[str]:
    """Return the ids of `episodes` that `trajectories` lack. R2R's scorer requires only three instructions a path."""
    predicted_ids = {trajectory.episode.id for trajectory in trajectories}
    required_ids = [episode.id for episode in episodes]
    if task == TASKS["r2r"]:
        required_ids = [episode_id for episode_id in required_ids if not re.search(r"_[3-9]$", episode_id)]
    return [episode_id for episode_id in required_ids if episode_id not in predicted_ids]


def _list_prediction_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    return sorted(file for file in path.glob("[!.]*") if file.suffix.lower() in (".json", ".jsonl"))


def _get_steps(entry: Mapping[str, Any]) -> list[Any]:
    """Return the steps: each a viewpoint, [viewpoint, heading, elevation], or DUET's list of viewpoints."""
    # RxR's predictions have a `path`. So have its annotations, where that is the ground truth.
    is_rxr_prediction = "instruction_id" in entry and "instruction" not in entry and "path" in entry
    if not ("trajectory" in entry or is_rxr_prediction):
        raise UserError(f"it {describe_missing_key(entry, 'trajectory')}. {FORMAT_HINT}")
    steps = entry["trajectory"] if "trajectory" in entry else entry["path"]
    if not isinstance(steps, list):
        raise UserError(f"its trajectory must be a list, got {json.dumps(steps)[:60]}. {FORMAT_HINT}")
    for step in steps:
        if not (isinstance(step, str) or step == [] or (isinstance(step, list) and isinstance(step[0], str))):
            raise UserError(f"a step must begin with a viewpoint id, got {json.dumps(step)[:60]}. {FORMAT_HINT}")
    return steps


def _parse_trajectory(entry: Mapping[str, Any], episode: Episode, data: DataDirectory, task: Task) -> Trajectory:
    graph = data.graph(episode.scan)
    steps = ([step] if isinstance(step, str) else step for step in _get_steps(entry))
    viewpoints = (part for step in steps for part in step if isinstance(part, str))
    path = tuple(graph.node(viewpoint) for viewpoint, _ in groupby(viewpoints))
    if path[:1] != episode.path[:1]:
        raise UserError(f"it does not start at {graph.viewpoints[episode.path[0]]}.")
    graph.validate_path(path)
    return Trajectory(episode, path, _parse_object_id(entry) if task.has_objects else NO_OBJECT)


def _parse_object_id(entry: Mapping[str, Any]) -> int:
    hint = f"Give the chosen object as predObjId, or {NO_OBJECT} for none."
    object_ids = {}
    for key in filter(entry.__contains__, OBJECT_KEYS):
        try:
            object_ids[key] = NO_OBJECT if entry[key] in NO_OBJECT_VALUES else parse_integer(entry[key])
        except (TypeError, ValueError, OverflowError) as error:
            raise UserError(f"its {key} must be an integer, got {json.dumps(entry[key])}. {hint}") from error
    if not object_ids:
        raise UserError(f"it has neither {' nor '.join(OBJECT_KEYS)}, but only {', '.join(entry)}. {hint}")
    if object_ids == {"predObjId": 0, "pred_objid": NO_OBJECT}:  # NaviLLM's placeholder, though 0 is a valid id
        return NO_OBJECT
    if len(set(object_ids.values())) > 1:
        values = " and ".join(json.dumps(entry[key]) for key in OBJECT_KEYS)
        raise UserError(f"its {' and '.join(OBJECT_KEYS)} differ: {values}. Keep one.")
    return next(iter(object_ids.values()))


def find_format_violations(path: Path, task: Task) -> list[str]:
    """Describe each way in which predictions that `read_predictions` accepts differ from the leaderboard format."""
    files = _list_prediction_files(path)
    content = read_json(path) if files == [path] and path.suffix.lower() != ".jsonl" else None
    entries = content if isinstance(content, list) else [entry for file in files for entry in read_records(file)]
    violations = []
    if not isinstance(content, list):
        violations.append("it is not one JSON file with a list of predictions")
    if not all(isinstance(entry.get("instr_id"), str) for entry in entries):
        violations.append("its ids are not all strings under instr_id")
    if not all("trajectory" in entry for entry in entries):
        violations.append("its steps are under path, as RxR has them, and not trajectory")
    steps = [step for entry in entries for step in _get_steps(entry)]
    if not all(map(_is_pose, steps)):
        is_nested = all(isinstance(step, list) and all(isinstance(part, str) for part in step) for step in steps)
        predicate = "are nested lists of viewpoints, as DUET writes them, and not" if is_nested else "are not all"
        violations.append(f"its steps {predicate} [viewpoint, heading, elevation]")
    if task.has_objects:
        if not all("predObjId" in entry for entry in entries):
            violations.append("its objects are under pred_objid, as DUET writes them, and not predObjId")
        elif not all(re.fullmatch(r"-?\d+|None", str(entry["predObjId"])) for entry in entries):
            violations.append("its predObjId is not always an integer")  # the official scorer compares strings
    return violations


def _is_pose(step: Any) -> bool:
    if not (isinstance(step, list) and len(step) == 3 and isinstance(step[0], str)):
        return False
    return all(isinstance(angle, int | float) and math.isfinite(angle) for angle in step[1:])
