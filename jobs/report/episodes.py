"""Serializes a traced episode for the report's episode browser: the actions at every step, and their attribution."""

from itertools import pairwise
from typing import Any

import numpy as np

from gsvln.navigator.data.episodes import NO_OBJECT, Episode
from gsvln.navigator.environment.actions import STOP
from gsvln.navigator.environment.topological_map import UNKNOWN
from gsvln.navigator.evaluation.attribution import StepAttribution
from gsvln.navigator.evaluation.evaluator import Evaluator
from gsvln.navigator.evaluation.metrics import NOT_SCORED, SUCCESS
from gsvln.navigator.evaluation.predictions import Trajectory
from gsvln.navigator.evaluation.tracing import StepTrace, select_stop_step
from gsvln.navigator.model.text import InstructionTokenizer

STOP_NODE = -1  # STOP in drawing.js
MIN_JUMP_PROBABILITY = 0.02  # A node that is not adjacent is listed from this probability.
MIN_RELATIVE_INSTANCE_WEIGHT = 0.15  # as a fraction of the step's highest instance weight
MIN_INSTANCE_WEIGHT = 1e-3


class EpisodeSerializer:
    """Converts the traced trajectories of `evaluator` to the JSON that browser.js reads."""

    def __init__(self, evaluator: Evaluator) -> None:
        self._evaluator = evaluator
        self._tokenizer = InstructionTokenizer(evaluator.run.text_directory)

    def serialize_episode(self, trajectory: Trajectory, traces: list[StepTrace]) -> dict[str, Any]:
        """Return the JSON object of `trajectory`, whose `traces` include their attributions."""
        task = self._evaluator.task
        scorer = self._evaluator.scorer
        episode = trajectory.episode
        outcome = self._evaluator.classify_outcome(trajectory)
        words, word_indices = self._split_instruction(episode)
        steps = [_serialize_step(trace, trace.attribution, word_indices) for trace in traces if trace.attribution]
        stop_step = select_stop_step(traces, not task.follows_path)
        metrics = scorer.score_episodes([trajectory]) if scorer else {}
        objects = None
        if task.has_objects:
            predicted_id = None if trajectory.object_id == NO_OBJECT else trajectory.object_id
            objects = {"target": episode.target, "predicted": predicted_id}
        return {
            "id": episode.id,
            "scan": episode.scan,
            "words": words,
            "groundTruthPath": episode.path if scorer else [],
            "trajectory": trajectory.path,
            "metrics": {name: round(metrics[name][0], 1) for name in task.reported if metrics},
            "outcome": outcome,
            "steps": steps,
            "errorStep": _find_error_step(steps, outcome, stop_step),
            "stopStep": stop_step,
            "objects": objects,
        }

    def _split_instruction(self, episode: Episode) -> tuple[list[str], list[int]]:
        """Split the instruction before every word, and keep its whitespace.

        Returns:
            The words, and the index of every token's word, which is UNKNOWN for a special token.
        """
        text = self._tokenizer.decode_instruction(episode)
        encoding = self._tokenizer.tokenizer.encode(text)
        word_starts: dict[int, int] = {}
        for word_index, (start, _) in zip(encoding.word_ids, encoding.offsets, strict=True):
            if word_index:  # The first word starts at 0, so that it includes any leading whitespace.
                word_starts.setdefault(word_index, start)
        boundaries = [0, *sorted(word_starts.values()), len(text)]
        words = [text[start:end] for start, end in pairwise(boundaries)]
        return words, [UNKNOWN if word_index is None else word_index for word_index in encoding.word_ids]


def _find_error_step(steps: list[dict[str, Any]], outcome: str, stop_step: int) -> int | None:
    """Return the step at which a failure first deviates from the teacher or else stops, or None if it is no failure."""
    if outcome in (SUCCESS, NOT_SCORED):
        return None
    if outcome == "wrong object":
        return stop_step
    return next((index for index, step in enumerate(steps) if step["action"] != step["teacherAction"]), stop_step)


def _serialize_step(trace: StepTrace, attribution: StepAttribution, word_indices: list[int]) -> dict[str, Any]:
    """Return the JSON object of one step, in which an action is its destination node or STOP_NODE."""
    action_nodes = np.append(STOP_NODE, trace.nodes).tolist()
    token_count = len(attribution.words)  # including the batch's padding
    token_words = np.array([*word_indices, *[UNKNOWN] * token_count])[:token_count]
    word_attention = np.bincount(token_words + 1, attribution.words, max(word_indices) + 2)[1:]
    max_attention = max(attribution.words.max(), word_attention.max(initial=0))
    attention_digits = (9 * word_attention / max_attention if max_attention > 0 else word_attention).round().astype(int)

    min_weight = max(MIN_RELATIVE_INSTANCE_WEIGHT * attribution.instance_weights[0], MIN_INSTANCE_WEIGHT)
    instances = zip(attribution.instances, attribution.instance_weights, attribution.matched_words, strict=True)
    return {
        "node": action_nodes[1 + trace.current_slot],
        "heading": round(np.degrees(float(attribution.heading))),
        "action": action_nodes[attribution.action],
        "teacherAction": None if attribution.expert_action == UNKNOWN else action_nodes[attribution.expert_action],
        "actions": _serialize_actions(trace, attribution, action_nodes),
        "attention": "".join(map(str, attention_digits.clip(0, 9))),  # one digit per word
        "instances": [
            [int(instance), UNKNOWN if token == UNKNOWN else int(token_words[token])]
            for instance, weight, token in instances
            if weight >= min_weight
        ],
    }


def _serialize_actions(trace: StepTrace, attribution: StepAttribution, action_nodes: list[int]) -> list[list[float]]:
    """Return a row for STOP, every allowed candidate, and every relevant jump to a node that is not adjacent.

    A row is `[node, is_local, probability in percent, global score, *local scores]`. A jump has one local score: the
    sum of the terms when its node was last observed. Scores are centred on the local actions, since a softmax is
    invariant to a shift.
    """
    local_actions = np.append(STOP, 1 + attribution.candidates[attribution.candidates != UNKNOWN])
    is_allowed = np.isfinite(attribution.logits[local_actions])
    local_terms = attribution.level_scores[:, : len(local_actions)].T[is_allowed].astype(float)  # (action, term)
    local_actions = local_actions[is_allowed]
    mean_terms = local_terms.mean(0)
    global_scores = attribution.global_scores.astype(float)
    local_totals = attribution.logits - global_scores - mean_terms.sum()
    global_scores -= global_scores[local_actions].mean()

    probable_actions = np.flatnonzero(trace.probabilities >= MIN_JUMP_PROBABILITY)
    jumps = {attribution.action, attribution.expert_action, *probable_actions} - {*local_actions, UNKNOWN}
    rows = [(action, True, terms) for action, terms in zip(local_actions, local_terms - mean_terms, strict=True)]
    rows += [(action, False, [local_totals[action]]) for action in sorted(jumps) if np.isfinite(local_totals[action])]
    percentages = 100 * trace.probabilities.astype(float)
    return [
        [
            action_nodes[action],
            int(is_local),
            *np.round([percentages[action], global_scores[action], *terms], 1).tolist(),
        ]
        for action, is_local, terms in rows
    ]
