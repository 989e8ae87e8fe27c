"""Sentences that qualify a score: checkpoint selection, overlap with training data, and unfinished training."""

from collections.abc import Mapping
from typing import Any

SOURCE_NAMES = {
    "train": "the run's train split",
    "augment": "the run's augmentation files",
    "start_from": "the training data of the run that it started from",
}


def list_caveats(result: Mapping[str, Any]) -> list[str]:
    """Return all caveats of an evaluation result, or of one run's entry in a comparison."""
    return [*_describe_selection(result), *list_warnings(result)]


def list_warnings(result: Mapping[str, Any]) -> list[str]:
    """Return the caveats on training progress and on overlap with training data."""
    return [*_describe_progress(result["training"]), *_describe_overlap(result["training_overlap"], result["episodes"])]


def format_progress(training: Mapping[str, Any]) -> str:
    """Format a run's saved step and its budget, as in "step 4 of 400"."""
    budget = training["budget"]
    time_limit = f" or {budget['minutes']:g} minutes" if budget["minutes"] else ""
    return f"step {training['step']} of {budget['steps']}{time_limit}"


def _describe_selection(result: Mapping[str, Any]) -> list[str]:
    selection = result["selection"]
    validation_count = selection["episodes_in_validation_scans"]
    if not selection["selected_on"]:
        sentence = "The checkpoint is the last one saved, and was not selected on any split."
        if selection["starts_from_another_run"] and validation_count:
            sentence += " Its initial weights are another run's best checkpoint on val_unseen."
        return [sentence]
    sentence = f"The checkpoint was selected on {selection['selected_on']} by {selection['selected_by'].upper()}"
    if not selection["is_selection_split"]:
        return [f"{sentence}."]
    return [
        f"{sentence}, and {validation_count} of the {result['episodes']} episodes are in that split's scans, so their "
        "scores are optimistic. `gsvln eval --checkpoint last` and `gsvln compare --checkpoint last` use the "
        "final weights."
    ]


def _describe_progress(training: Mapping[str, Any]) -> list[str]:
    if training["finished"] is None:
        return [f"last.safetensors is missing, so training may have stopped at {format_progress(training)} or later."]
    return [] if training["finished"] else [f"Training is unfinished, at {format_progress(training)}."]


def _describe_overlap(overlap: Mapping[str, Any], episode_count: int) -> list[str]:
    sentences = []
    for source, counts in overlap["sources"].items():
        if counts["episodes"]:
            sentences.append(f"{counts['episodes']} of the {episode_count} episodes are in {SOURCE_NAMES[source]}.")
        if counts["routes"] > counts["episodes"]:
            sentences.append(
                f"{counts['routes']} of the {episode_count} episodes follow a route in {SOURCE_NAMES[source]}."
            )
    if overlap["unchecked"]:
        sources = " and ".join(SOURCE_NAMES[source] for source in overlap["unchecked"])
        sentences.append(
            f"Overlap with {sources} was not fully checked: gsvln 0.4.0 and earlier did not index training episodes. "
            "Repeating the `gsvln train` command of such a run writes the index."
        )
    if overlap["in_training_scans"]:
        sentences.append(f"{overlap['in_training_scans']} of the {episode_count} episodes are in training scans.")
    return sentences
