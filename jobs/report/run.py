"""The run report: metrics, training curves, and a browser of episodes."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from gsvln.jobs.report.curves import plot_curves
from gsvln.jobs.report.episodes import EpisodeSerializer
from gsvln.jobs.report.page import write_page
from gsvln.jobs.report.scans import serialize_scan
from gsvln.navigator.evaluation.attribution import list_score_names
from gsvln.navigator.evaluation.caveats import list_caveats
from gsvln.navigator.evaluation.evaluator import Evaluator, TracedTrajectories
from gsvln.navigator.evaluation.inference import trace_trajectories
from gsvln.navigator.evaluation.metric_names import METRICS
from gsvln.navigator.evaluation.predictions import Trajectory
from gsvln.navigator.model.factory import resolve_policy_class
from gsvln.navigator.model.policy import Policy
from gsvln.navigator.runs.checkpoints import read_state
from gsvln.shared.data import validate_known_id

MAX_PANORAMA_COUNT = 280  # Limits the rendering time and the size of the page.


def write_run_report(
    evaluator: Evaluator, max_episode_count: int, output_path: Path | None = None, requested_ids: Sequence[str] = ()
) -> Path:
    """Write the report of a run on one split, evaluating it unless its result is cached.

    Args:
        evaluator: The checkpoint and the split.
        max_episode_count: The size of the random sample of episodes in the episode browser.
        output_path: The HTML file to write. By default one in the run directory, named after the result.
        requested_ids: The ids of further episodes to include, with a panorama at every step.

    Returns:
        The path of the report.
    """
    run = evaluator.run
    episode_ids = [episode.id for episode in evaluator.episodes]
    for episode_id in requested_ids:
        annotations = evaluator.data.annotations(evaluator.task.dataset)
        validate_known_id(f"{evaluator.split} episode", episode_id, episode_ids, annotations)
    sampled_ids = np.random.default_rng(0).permutation(episode_ids)[:max_episode_count].tolist()
    result, trajectories, traced_trajectories = _trace_episodes(evaluator, {*requested_ids, *sampled_ids})

    checkpoint_step = read_state(run.find_checkpoint(evaluator.checkpoint))["step"]
    if output_path is None:
        output_path = run.path / ("report.html" if evaluator.name == "val_unseen" else f"report.{evaluator.name}.html")
    write_page(
        output_path,
        "run.html",
        title=f"{run.path.resolve().name}: {evaluator.task.dataset} {evaluator.split}",
        metrics=METRICS,
        result=result,
        caveats=list_caveats(result),
        checkpoint_step=checkpoint_step,
        curves=plot_curves(run.path / "curves", evaluator.task, checkpoint_step),
        browser=_build_browser_data(evaluator, trajectories, traced_trajectories, requested_ids),
    )
    return output_path


def _trace_episodes(
    evaluator: Evaluator, traced_ids: set[str]
) -> tuple[dict[str, Any], list[Trajectory], TracedTrajectories]:
    """Return what `Evaluator.evaluate` does, but roll out only `traced_ids` if the split's result is cached."""
    result = evaluator.load_cached_result()
    if not result:
        return evaluator.evaluate(traced_ids)
    episodes = [episode for episode in evaluator.episodes if episode.id in traced_ids]
    graphs = [evaluator.data.graph(scan) for scan in sorted({episode.scan for episode in episodes})]
    navigator = evaluator.run.load_navigator(evaluator.checkpoint, graphs, evaluator.maps)
    rollouts = trace_trajectories(navigator, episodes, True)
    return result, evaluator.read_trajectories(), list(tqdm(rollouts, "episodes", len(episodes), unit="episode"))


def _build_browser_data(
    evaluator: Evaluator,
    trajectories: list[Trajectory],
    traced_trajectories: TracedTrajectories,
    requested_ids: Sequence[str],
) -> dict[str, Any]:
    """Return the JSON object that browser.js reads."""
    serializer = EpisodeSerializer(evaluator)
    episodes = [serializer.serialize_episode(trajectory, traces) for trajectory, traces in traced_trajectories]
    episodes.sort(key=lambda episode: (episode["scan"], len(episode["id"]), episode["id"]))  # "9_0" before "10_0"
    panorama_nodes = _select_panorama_nodes(episodes, requested_ids)
    scans = {
        scan: serialize_scan(evaluator, scan, [node for node_scan, node in panorama_nodes if node_scan == scan])
        for scan in tqdm(sorted({episode["scan"] for episode in episodes}), "rendering", unit="scan")
    }
    model_config = evaluator.run.read_metadata().config.model
    return {
        "scoreNames": list_score_names(model_config),
        "hasGlobalBranch": issubclass(resolve_policy_class(model_config), Policy),
        "metrics": {name: asdict(metric) for name, metric in METRICS.items()},
        "outcomeCounts": Counter(evaluator.classify_outcome(trajectory) for trajectory in trajectories).most_common(),
        "scans": scans,
        "episodes": episodes,
    }


def _select_panorama_nodes(episodes: list[dict[str, Any]], requested_ids: Sequence[str]) -> list[tuple[str, int]]:
    """Select every (scan, node) of the requested episodes, and those with the most first errors, then most visits."""
    requested_nodes = set()
    error_counts: Counter[tuple[str, int]] = Counter()
    visit_counts: Counter[tuple[str, int]] = Counter()
    for episode in episodes:
        nodes = [(episode["scan"], step["node"]) for step in episode["steps"]]
        visit_counts.update(nodes)
        if episode["errorStep"] is not None:
            error_counts[nodes[episode["errorStep"]]] += 1
        if episode["id"] in requested_ids:
            requested_nodes.update(nodes)
    ranked_nodes = sorted(visit_counts, key=lambda node: (-error_counts[node], -visit_counts[node]))
    return sorted(requested_nodes.union(ranked_nodes[:MAX_PANORAMA_COUNT]))
