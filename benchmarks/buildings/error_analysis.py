"""Classifies a navigator's failures, and probes it with modified instructions."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import product

import numpy as np

from benchmarks.buildings.annotations import Building
from gsvln.navigator.agent import Navigator
from gsvln.navigator.data.episodes import Episode
from gsvln.navigator.evaluation.inference import predict_trajectories
from gsvln.navigator.evaluation.metrics import SUCCESS_DISTANCE_M, Scorer
from gsvln.navigator.evaluation.predictions import Trajectory

MIN_LANDMARK_RANGE_M = 2.5
MAX_LANDMARK_RANGE_M = 6.0
MIN_LANDMARK_SEPARATION_M = 4.0


def compute_outcome_rates(trajectories: Sequence[Trajectory], buildings: Mapping[str, Building]) -> dict[str, float]:
    """Compute the percentage of `trajectories` with every outcome, using the regions of `buildings` by scan."""
    counts = Counter(_classify_outcome(trajectory, buildings[trajectory.episode.scan]) for trajectory in trajectories)
    return {outcome: 100 * count / len(trajectories) for outcome, count in counts.most_common()}


def run_instruction_probes(
    navigator: Navigator, episodes: Sequence[Episode], scorer: Scorer, buildings: Mapping[str, Building]
) -> dict[str, float]:
    """Measure how much a navigator depends on its instruction's content, sentence order and landmarks.

    Args:
        navigator: The agent to probe.
        episodes: R2R episodes, whose instructions are modified.
        scorer: The task's metrics.
        buildings: The annotated objects by scan.

    Returns:
        Percentages by table label.
    """
    rng = np.random.default_rng(0)

    def measure_success_rate(probe_episodes: Sequence[Episode]) -> float:
        trajectories = list(predict_trajectories(navigator, probe_episodes))
        return float(scorer.score_episodes(trajectories)["sr"].mean())

    shuffled_episodes = [
        replace(episode, instruction=episodes[index].instruction)
        for episode, index in zip(episodes, rng.permutation(len(episodes)), strict=True)
    ]
    multi_sentence_episodes = [episode for episode in episodes if len(_split_sentences(episode)) > 1]
    reversed_episodes = [
        replace(episode, instruction=" ".join(reversed(_split_sentences(episode))))
        for episode in multi_sentence_episodes
    ]
    landmark_accuracy = _measure_landmark_accuracy(navigator, episodes, buildings, rng)
    return {
        "SR with shuffled instructions": measure_success_rate(shuffled_episodes),
        "SR on multi-sentence instructions": measure_success_rate(multi_sentence_episodes),
        "The same, with the sentences reversed": measure_success_rate(reversed_episodes),
        "Ends nearer the named one of two visible objects (chance is 50)": landmark_accuracy,
    }


def _classify_outcome(trajectory: Trajectory, building: Building) -> str:
    ground_truth_path = list(trajectory.episode.path)
    goal_node = ground_truth_path[-1]
    end_node = trajectory.path[-1]
    distances_m = building.graph.distances_m
    goal_distances_m = distances_m[goal_node, list(trajectory.path)]
    if goal_distances_m[-1] < SUCCESS_DISTANCE_M:
        return "Success"
    if goal_distances_m.min() < SUCCESS_DISTANCE_M:
        return "Passed the goal"
    if end_node in ground_truth_path:
        return "Stopped early"
    if building.node_regions[end_node] == building.node_regions[goal_node]:
        return "Wrong turn, ending in the correct room"
    if distances_m[end_node, ground_truth_path].argmin() == 0:
        return "Wrong first turn"
    return "Wrong later turn, ending in the wrong room"


def _split_sentences(episode: Episode) -> list[str]:
    return [f"{sentence.strip()}." for sentence in re.split(r"[.!]", str(episode.instruction)) if sentence.strip()]


def _measure_landmark_accuracy(
    navigator: Navigator, episodes: Sequence[Episode], buildings: Mapping[str, Building], rng: np.random.Generator
) -> float:
    """Instruct the agent to go to both landmarks of a pair in turn, from every distinct start of `episodes`.

    Returns:
        The percentage of trajectories that end nearer the named landmark than the distractor.
    """
    probe_episodes = []
    landmark_positions_m = {}  # by episode id: the target, then the distractor
    episodes_by_start = {(episode.scan, episode.path[0]): episode for episode in episodes}
    for (scan, start_node), episode in episodes_by_start.items():
        building = buildings[scan]
        pairs = _list_landmark_pairs(building, start_node)
        if not pairs:
            continue
        pair = pairs[rng.integers(len(pairs))]
        for target, distractor in (pair, pair[::-1]):
            episode_id = f"{episode.id}_{target}"
            instruction = f"Walk to the {building.labels[target]} and stop next to it."
            probe_episodes.append(replace(episode, id=episode_id, instruction=instruction))
            landmark_positions_m[episode_id] = building.centres_m[[target, distractor]]
    is_correct = []
    for trajectory in predict_trajectories(navigator, probe_episodes):
        end_m = buildings[trajectory.episode.scan].graph.positions_m[trajectory.path[-1]]
        distances_m = np.linalg.norm(landmark_positions_m[trajectory.episode.id] - end_m, axis=1)
        is_correct.append(distances_m.argmin() == 0)
    return 100 * float(np.mean(is_correct))


def _list_landmark_pairs(building: Building, node: int) -> list[tuple[int, int]]:
    """List the ordered pairs of well-separated objects whose labels are unique among those visible from `node`."""
    visible_indices = building.find_visible_objects(node)
    label_counts = Counter(building.labels[index] for index in visible_indices)
    centres_m = building.centres_m
    ranges_m = np.linalg.norm(centres_m - building.graph.positions_m[node], axis=1)
    landmarks = [
        index
        for index in visible_indices
        if label_counts[building.labels[index]] == 1 and MIN_LANDMARK_RANGE_M < ranges_m[index] < MAX_LANDMARK_RANGE_M
    ]
    return [
        (first, second)
        for first, second in product(landmarks, landmarks)
        if np.linalg.norm(centres_m[first] - centres_m[second]) > MIN_LANDMARK_SEPARATION_M
    ]
