"""Compares groups of seeds on the same episodes: means, standard deviations and paired differences."""

from collections.abc import Sequence
from itertools import chain, combinations
from typing import Any

import numpy as np

from gsvln.navigator.evaluation.bootstrap import Scores, compute_interval
from gsvln.navigator.evaluation.caveats import list_caveats
from gsvln.navigator.evaluation.evaluator import Evaluator
from gsvln.navigator.evaluation.run_groups import RunGroup, validate_group
from gsvln.navigator.runs.fingerprints import hash_split_by_name
from gsvln.shared.errors import UserError, format_truncated_list


def compare_groups(groups: Sequence[RunGroup], splits: Sequence[str], checkpoint: str = "best") -> dict[str, Any]:
    """Return every group's means, and its differences from the first group.

    Args:
        groups: Groups of seeds. The first is the control.
        splits: The names of the splits to evaluate.
        checkpoint: The checkpoint of each run, "best" or "last".
    """
    for group in groups:
        validate_group(group, checkpoint)
    return {
        "groups": [{"name": group.name, "runs": [str(run.path) for run in group.runs]} for group in groups],
        "checkpoint": checkpoint,
        "splits": {split: _compare_on_split(groups, split, checkpoint) for split in splits},
    }


def summarize_pair(comparison: dict[str, Any]) -> dict[str, Any]:
    """Return the additional JSON keys of a `comparison` of two runs, a and b, on one split."""
    [split_result] = comparison["splits"].values()
    scores_a, scores_b = split_result["scores"]
    metrics = {
        name: {
            "a": scores_a[name]["mean"],
            "b": summary["mean"],
            "difference": summary["difference"],
            "interval": summary["interval"],
        }
        for name, summary in scores_b.items()
    }
    made_by = {"a": split_result["made_by"][0][0], "b": split_result["made_by"][1][0]}
    return {
        "episodes": split_result["episodes"],
        "scans": split_result["scans"],
        "metrics": metrics,
        "made_by": made_by,
    }


def _compare_on_split(groups: Sequence[RunGroup], split: str, checkpoint: str) -> dict[str, Any]:
    evaluators = [
        [Evaluator.from_run(run, split, checkpoint, group.overrides) for run in group.runs] for group in groups
    ]
    reference = evaluators[0][0]
    for evaluator in chain(*evaluators):
        _validate_same_episodes(reference, evaluator)
    for row in evaluators:
        _validate_same_maps(row)
    if not reference.scorer:
        raise UserError(f"{split} has no ground truth, so it has no metrics. Compare on val_unseen.")
    scans = [episode.scan for episode in sorted(reference.episodes, key=lambda episode: episode.id)]
    control_scores, *treatment_scores = map(_score_group, evaluators)
    summaries = [{name: _summarize_metric(scores, None, scans) for name, scores in control_scores.items()}]
    summaries += [
        {name: _summarize_metric(scores, control_scores[name], scans) for name, scores in group_scores.items()}
        for group_scores in treatment_scores
    ]
    return {
        "episodes": len(scans),
        "scans": len(reference.graphs),
        "scores": summaries,
        "made_by": [[evaluator.made_by for evaluator in row] for row in evaluators],
        "is_selection_split": any(
            evaluator.provenance["selection"]["is_selection_split"] for evaluator in chain(*evaluators)
        ),
        "provenance": [[evaluator.provenance for evaluator in row] for row in evaluators],
        "notes": [*_collect_caveats(evaluators), *_list_interval_notes(groups, evaluators)],
    }


def _collect_caveats(evaluators: Sequence[Sequence[Evaluator]]) -> list[str]:
    """Return each distinct caveat once, with the runs that it applies to unless it applies to all."""
    runs_by_caveat: dict[str, list[str]] = {}
    for row in evaluators:
        for evaluator in row:
            for caveat in list_caveats(evaluator.provenance):
                runs_by_caveat.setdefault(caveat, []).append(str(evaluator.run.path))
    run_count = sum(map(len, evaluators))
    return [
        caveat if len(runs) == run_count else f"{format_truncated_list(runs)}: {caveat}"
        for caveat, runs in runs_by_caveat.items()
    ]


def _list_interval_notes(groups: Sequence[RunGroup], evaluators: Sequence[Sequence[Evaluator]]) -> list[str]:
    """Explain missing intervals and standard deviations, and name groups that are not independent."""
    notes = []
    if len(groups) > 1 and len(evaluators[0][0].graphs) < 2:
        notes.append("There are no intervals: an interval resamples scans and needs two scans, and this split has 1.")
    if names := [group.name for group in groups if len(group.runs) == 1]:
        notes.append(f"With one run, seed variance is not measured for {format_truncated_list(names)}.")
    identities = [
        {(evaluator.made_by["checkpoint_sha256"], evaluator.inputs["maps"]) for evaluator in row} for row in evaluators
    ]
    for first, second in combinations(range(len(groups)), 2):
        if shared := identities[first] & identities[second]:
            notes.append(f"{groups[first].name} and {groups[second].name} share {len(shared)} identical run(s).")
    return notes


def _score_group(evaluators: Sequence[Evaluator]) -> dict[str, Scores]:
    """Return every metric for every seed and episode, with the episodes in order of id."""
    seed_scores = []
    for evaluator in evaluators:
        # Node indices follow the row order of shards, so a run's trajectories are scored on its graphs.
        assert evaluator.scorer is not None
        seed_scores.append(evaluator.scorer.score_episodes(evaluator.get_trajectories()))
    return {name: np.stack([scores[name] for scores in seed_scores]) for name in seed_scores[0]}


def _summarize_metric(scores: Scores, control_scores: Scores | None, scans: Sequence[str]) -> dict[str, Any]:
    seed_means = scores.mean(1)
    summary: dict[str, Any] = {"mean": seed_means.mean(), "sd": seed_means.std(ddof=1) if len(scores) > 1 else None}
    if control_scores is not None:
        summary["difference"] = seed_means.mean() - control_scores.mean(1).mean()
        summary["interval"] = compute_interval(scans, scores, control_scores) if len(set(scans)) > 1 else None
    return summary


def _validate_same_maps(evaluators: Sequence[Evaluator]) -> None:
    reference = evaluators[0]
    for evaluator in evaluators[1:]:
        if evaluator.inputs["maps"] != reference.inputs["maps"]:
            raise UserError(
                f"{reference.run.path} and {evaluator.run.path} are in one group, but their maps {reference.maps} and "
                f"{evaluator.maps} have different values. Name one directory for both with --maps."
            )


def _validate_same_episodes(reference: Evaluator, evaluator: Evaluator) -> None:
    """Raise UserError unless the task, episodes, graphs and boxes match, in any node order."""
    runs = f"{reference.run.path} and {evaluator.run.path}"
    if reference.task != evaluator.task:
        raise UserError(f"{runs} differ in their task. Compare runs of one task.")
    if reference.inputs == evaluator.inputs:
        return
    expected_hashes = hash_split_by_name(reference.episodes, reference.data, reference.task.has_objects)
    actual_hashes = hash_split_by_name(evaluator.episodes, evaluator.data, evaluator.task.has_objects)
    for name, expected_hash in expected_hashes.items():
        if actual_hashes.get(name) != expected_hash:
            raise UserError(f"{runs} differ in their {name}. Name one data directory for both with --data.")
