"""The per-step traces of an episode on the host, and the trajectory that they define."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from gsvln.navigator.batches import gather_rows
from gsvln.navigator.data.episodes import NO_OBJECT, Episode
from gsvln.navigator.data.feature_store import FeatureStore
from gsvln.navigator.environment.actions import STOP
from gsvln.navigator.environment.topological_map import find_slot_path
from gsvln.navigator.evaluation.attribution import StepAttribution
from gsvln.navigator.evaluation.predictions import Trajectory
from gsvln.navigator.rollout import RolloutStep


@dataclass(frozen=True)
class StepTrace:
    """The topological map and the prediction of one episode at one step."""

    current_slot: int  # the agent's slot in the topological map
    nodes: Int[np.ndarray, " slot"]  # indices within the scan
    predecessors: Int[np.ndarray, " slot"]  # the predecessors on the shortest known paths from the agent's slot
    probabilities: Float[np.ndarray, " 1+slot"]
    object_id: int  # the object that the policy would select if it stopped, or NO_OBJECT
    attribution: StepAttribution | None = None  # the attribution, if it was requested


def trace_step(step: RolloutStep, store: FeatureStore, first_nodes: Int[Tensor, " episode"]) -> Iterator[StepTrace]:
    """Return a trace for every row of a rollout step.

    Args:
        step: A step in which the policy acted.
        store: The features from which the object ids are read.
        first_nodes: The node offset of the scan of every episode in the batch.
    """
    topological_map = step.nav.topological_map
    output = step.policy_output
    assert output is not None
    object_ids = torch.full_like(step.action, NO_OBJECT)
    if output.object_logits is not None:
        object_ids = gather_rows(store.gather_object_ids(topological_map.current_node), output.object_logits.argmax(1))
    columns = (
        topological_map.current_slot,
        topological_map.nodes - first_nodes[step.nav.episodes, None],
        gather_rows(topological_map.predecessors, topological_map.current_slot),
        output.logits.softmax(1),
        object_ids,
    )
    return map(StepTrace, *(column.numpy(force=True) for column in columns))


def build_trajectory(episode: Episode, traces: list[StepTrace], allow_backtrack: bool) -> Trajectory:
    """Expand the moves in `traces` into edges, and end `episode` at the step that `select_stop_step` selects."""
    stop_trace = traces[select_stop_step(traces, allow_backtrack)]
    slots = [traces[0].current_slot]
    for source, target in zip(traces, [*traces[1:], stop_trace], strict=True):
        slots += find_slot_path(source.current_slot, target.current_slot, source.predecessors)
    return Trajectory(episode, tuple(traces[-1].nodes[slots].tolist()), int(stop_trace.object_id))


def select_stop_step(traces: list[StepTrace], allow_backtrack: bool) -> int:
    """Return the index of the step at whose node the trajectory ends.

    Args:
        traces: All steps of an episode.
        allow_backtrack: Select the step with the highest probability of STOP, as DUET does, instead of the last.
    """
    if allow_backtrack:
        return int(np.argmax([trace.probabilities[STOP] for trace in traces]))
    return len(traces) - 1
