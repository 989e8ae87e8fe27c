"""Greedy inference in float32, in batches that fit the device."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch

from gsvln.navigator.agent import Navigator
from gsvln.navigator.data.episodes import Episode
from gsvln.navigator.evaluation.attribution import Attributor
from gsvln.navigator.evaluation.predictions import Trajectory
from gsvln.navigator.evaluation.tracing import StepTrace, build_trajectory, trace_step
from gsvln.navigator.rollout import run_rollout
from gsvln.shared.devices import disable_tf32
from gsvln.shared.gpu_memory import gpu_memory

MAX_GPU_BATCH_SIZE = 512
CPU_BATCH_SIZE = 128


def select_batch_size(device: torch.device) -> int:
    """Return the number of episodes to evaluate at once on `device`."""
    return gpu_memory.select_batch_size(MAX_GPU_BATCH_SIZE) if device.type == "cuda" else CPU_BATCH_SIZE


def predict_trajectories(navigator: Navigator, episodes: Sequence[Episode]) -> Iterator[Trajectory]:
    """Yield the trajectory of `navigator` for all `episodes`, in the order of `trace_trajectories`."""
    return (trajectory for trajectory, _ in trace_trajectories(navigator, episodes))


def trace_trajectories(
    navigator: Navigator, episodes: Sequence[Episode], with_attribution: bool = False
) -> Iterator[tuple[Trajectory, list[StepTrace]]]:
    """Yield the trajectory and the step traces of every episode, sorted by instruction length to minimize padding.

    Args:
        navigator: The policy with its graphs and features. The policy is put in evaluation mode.
        episodes: The episodes to run.
        with_attribution: Whether to add the attribution of every step to its trace.
    """
    navigator.policy.eval()
    allow_backtrack = not navigator.policy.task.follows_path
    remaining_episodes = sorted(episodes, key=lambda episode: len(episode.instruction))
    while remaining_episodes:
        batch_traces = gpu_memory.retry_on_oom(
            partial(_trace_next_batch, navigator, remaining_episodes, with_attribution)
        )
        for episode, traces in zip(remaining_episodes, batch_traces, strict=False):
            yield build_trajectory(episode, traces, allow_backtrack), traces
        del remaining_episodes[: len(batch_traces)]


def _trace_next_batch(
    navigator: Navigator, episodes: Sequence[Episode], with_attribution: bool
) -> list[list[StepTrace]]:
    """Trace as many of the first `episodes` as fit the device."""
    graph = navigator.graph
    batch = episodes[: select_batch_size(graph.device)]
    batch_traces: list[list[StepTrace]] = [[] for _ in batch]
    # At a lower precision, rounding would make a nearly tied action depend on the rest of the batch.
    with torch.inference_mode(), disable_tf32():
        first_nodes = graph.to_array([graph.first_node[episode.scan] for episode in batch])
        attributor = Attributor(navigator, batch) if with_attribution else None
        for step in run_rollout(navigator, batch, navigator.initialize_state(batch)):
            traces = list(trace_step(step, navigator.feature_store, first_nodes))
            if attributor:
                pairs = zip(traces, attributor.attribute_step(step), strict=True)
                traces = [replace(trace, attribution=attribution) for trace, attribution in pairs]
            for episode_index, trace in zip(step.nav.episodes.tolist(), traces, strict=True):
                batch_traces[episode_index].append(trace)
    return batch_traces
