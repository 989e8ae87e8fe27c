"""Which experiment a run belongs to, how far it was trained, and how its checkpoint was selected."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from gsvln.navigator.config import TrainConfig
from gsvln.navigator.data.episodes import Episode
from gsvln.navigator.runs.checkpoints import read_state
from gsvln.navigator.runs.directory import RunDirectory

SELECTION_SPLIT = "val_unseen"


def describe_experiment(run: RunDirectory) -> dict[str, Any]:
    """Return the settings and input fingerprints that all seeds of one experiment share.

    A top-level key that the run's format did not record is absent.
    """
    metadata = run.read_metadata()
    experiment = {"task": metadata.task_name, **asdict(metadata.config), **metadata.inputs.to_dict()}
    experiment["plugins"] = metadata.plugins
    for name in ("seed", *TrainConfig.BOUND_MEMORY):
        del experiment["train"][name]
    # Each seed may start from its own seed of an earlier experiment, so the checkpoint's hash is not compared.
    experiment["start_from"] = metadata.inputs.start_from is not None
    if metadata.start_from_experiment:
        experiment["start_from_experiment"] = metadata.start_from_experiment
    if SELECTION_SPLIT in metadata.splits:
        experiment["map_values"] = metadata.splits[SELECTION_SPLIT]["maps"]
    return experiment


def describe_progress(run: RunDirectory) -> dict[str, Any]:
    """Return the latest saved step, the budget, and `finished`, which is None if the last checkpoint was deleted."""
    budget = run.read_metadata().config.budget
    paths = [path for name in ("last", "best") if (path := run.get_checkpoint_path(name)).exists()]
    state = read_state(paths[0]) if paths else {"step": 0, "seconds": 0}
    finished: bool | None = budget.compute_progress(state["step"], state["seconds"]) >= 1
    if not finished and paths == [run.get_checkpoint_path("best")]:
        finished = None
    return {"finished": finished, "step": state["step"], "budget": asdict(budget)}


def describe_selection(run: RunDirectory, checkpoint: str, split: str, episodes: Sequence[Episode]) -> dict[str, Any]:
    """Describe how a checkpoint was selected, and whether the selection used the evaluated scans.

    Args:
        run: The evaluated run.
        checkpoint: "best" or "last".
        split: The name of the evaluated split or file.
        episodes: The evaluated episodes.
    """
    metadata = run.read_metadata()
    has_one_candidate = metadata.config.train.validations == 1 and not metadata.budget_extended
    is_selected = checkpoint == "best" and not has_one_candidate
    if metadata.seen_scans is not None:
        all_scans = {scan for tier in metadata.inputs.maps.values() for scan in tier["scans"]}
        validation_scans = all_scans.difference(metadata.seen_scans)
        episode_count = sum(episode.scan in validation_scans for episode in episodes)
    else:  # Format 1 does not distinguish training scans from validation scans.
        episode_count = len(episodes) if split == SELECTION_SPLIT else 0
    return {
        "checkpoint": checkpoint,
        "step": read_state(run.find_checkpoint(checkpoint))["step"],
        "selected_on": SELECTION_SPLIT if is_selected else None,
        "selected_by": metadata.task.best_by if is_selected else None,
        "is_selection_split": is_selected and episode_count > 0,
        "episodes_in_validation_scans": episode_count,
        "starts_from_another_run": metadata.inputs.start_from is not None,
    }
