"""Running a policy through `run_rollout` on an external environment, from that environment's observations alone."""

from array import array
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Int
from torch import Tensor

from gsvln.navigator.agent import Navigator
from gsvln.navigator.data.custom_records import is_custom_record, pool_record
from gsvln.navigator.data.episodes import NO_OBJECT, Episode
from gsvln.navigator.data.feature_store import FeatureStore, RecordType, ViewpointFeatures
from gsvln.navigator.environment.actions import STOP
from gsvln.navigator.environment.graph import NO_NEIGHBOUR, BatchedNavGraph, Candidates
from gsvln.navigator.environment.observation import Observation
from gsvln.navigator.environment.topological_map import find_slot_path
from gsvln.navigator.evaluation.tracing import StepTrace, select_stop_step, trace_step
from gsvln.navigator.model.interface import NavigationPolicy
from gsvln.navigator.model.text import InstructionTokenizer
from gsvln.navigator.rollout import run_rollout
from gsvln.shared.devices import CPU
from gsvln.shared.records import Objects, Record
from gsvln.shared.store.directory import open_shard

FIRST_ROW = torch.zeros(1, dtype=torch.long)


class ObservedScan:
    """A `Navigator`'s graph and feature store for a single episode, which know only the current observation.

    Nodes are numbered in the order of their first observation. Every method's `nodes` is the current node.

    Args:
        observation: The first observation.
        policy: The policy whose records and PCAs are applied.
        maps: The directory of shards, from which a custom level's records are pooled.
        degree: The number of candidates to pad to.
    """

    device = CPU
    to_array = BatchedNavGraph.to_array

    def __init__(self, observation: Observation, policy: NavigationPolicy, maps: Path, degree: int) -> None:
        self.first_node = {observation.scan: 0}
        self.degree = degree
        self._policy = policy
        self._maps = maps
        self._nodes = {observation.viewpoint: 0}
        self.set_observation(observation)

    def set_observation(self, observation: Observation) -> None:
        """Replace the current observation, after the environment has moved the agent."""
        self._observation = observation
        self._store: FeatureStore | None = None

    def list_route(self, trace: StepTrace, slot: int) -> list[str]:
        """Return the viewpoints of the shortest known path from the step `trace` to `slot`."""
        viewpoints = list(self._nodes)
        return [viewpoints[node] for node in trace.nodes[find_slot_path(trace.current_slot, slot, trace.predecessors)]]

    def get_candidates(self, nodes: Int[Tensor, " row"]) -> Candidates:
        """Return the candidates of the current observation."""
        candidates = self._observation.candidates
        padding = (0, self.degree - len(candidates))
        neighbours = [self._nodes.setdefault(candidate.viewpoint, len(self._nodes)) for candidate in candidates]
        padded_neighbours = F.pad(torch.tensor([neighbours], dtype=torch.long), padding, value=NO_NEIGHBOUR)
        views = F.pad(torch.tensor([[candidate.view for candidate in candidates]], dtype=torch.long), padding)
        offsets_m = torch.tensor([candidate.offset_m for candidate in candidates]).view(1, len(candidates), 3)
        offsets_m = F.pad(offsets_m, (0, 0, *padding))
        return Candidates(padded_neighbours != NO_NEIGHBOUR, padded_neighbours, views, offsets_m)

    def gather_features(self, nodes: Int[Tensor, " row"]) -> ViewpointFeatures:
        """Return the records of the current observation."""
        return self._load_store().gather_features(FIRST_ROW)

    def gather_object_ids(self, nodes: Int[Tensor, " row"]) -> Int[Tensor, "row object"]:
        """Return the object ids of the current observation."""
        return self._load_store().gather_object_ids(FIRST_ROW)

    def _load_store(self) -> FeatureStore:
        """Return a feature store whose only node is the current viewpoint."""
        if self._store is None:
            records = {}
            offsets = {}
            for record_type in self._policy.reads:
                record = self._policy.pca(self._read_record(record_type).map_arrays(torch.from_numpy))
                if record_type.get_offsets_name():
                    offsets[record_type] = torch.tensor([0, len(getattr(record, fields(record)[0].name))])
                    records[record_type] = record.map_arrays(_append_padding_row)
                else:
                    records[record_type] = record.map_arrays(lambda values: values[None])
            self._store = FeatureStore(records, offsets)
        return self._store

    def _read_record(self, record_type: RecordType) -> Record:
        """Read one record of the current viewpoint, in the precision in which evaluation reads it."""
        observation = self._observation
        if is_custom_record(record_type):
            with open_shard(self._maps, observation.scan) as shard:
                gaussians = shard.gaussians(observation.viewpoint)
                return record_type(**pool_record(record_type, gaussians, shard.semantics(observation.viewpoint)))
        tier = observation.objects if record_type is Objects else observation.tokens
        record = record_type(**{field.name: getattr(tier, field.name) for field in fields(record_type)})
        return record_type(**record.encode())


@torch.inference_mode()
def run_interactive_episode(
    policy: NavigationPolicy,
    tokenizer: InstructionTokenizer,
    observation: Observation,
    step_environment: Callable[..., Observation],
    maps: Path,
    max_degree: int,
) -> None:
    """Run one episode to its end, with the moves that evaluation would make.

    Args:
        policy: A policy on the CPU, in evaluation mode.
        tokenizer: Its tokenizer.
        observation: The episode's first observation.
        step_environment: The environment's `step`, which takes a route or None, and an object id.
        maps: The environment's directory of shards.
        max_degree: The maximum number of candidates of an observation.
    """
    scan: Any = ObservedScan(observation, policy, maps, max_degree)
    navigator = Navigator(policy, tokenizer, scan, scan)
    instruction = observation.instruction
    episode = Episode(
        id="given",
        scan=observation.scan,
        instruction=instruction if isinstance(instruction, str) else array("H", instruction),
        path=(0,),
        heading=observation.heading,
    )
    traces = []
    for step in run_rollout(navigator, [episode], navigator.initialize_state([episode])):
        [trace] = trace_step(step, scan, first_nodes=FIRST_ROW)
        traces.append(trace)
        action = int(step.action)
        if action != STOP and not step.is_truncated:
            scan.set_observation(step_environment(scan.list_route(trace, action - 1)))

    stop_trace = traces[select_stop_step(traces, not policy.task.follows_path)]
    if return_route := scan.list_route(traces[-1], stop_trace.current_slot):
        step_environment(return_route)
    step_environment(None, None if stop_trace.object_id == NO_OBJECT else int(stop_trace.object_id))


def _append_padding_row(items: Tensor) -> Tensor:
    return torch.cat([items, items.new_zeros(1, *items.shape[1:])])
