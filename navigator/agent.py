"""The navigator: a policy, with its tokenizer, the navigation graphs and the features of their viewpoints."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from gsvln.navigator.data.episodes import Episode
from gsvln.navigator.data.feature_store import FeatureStore, load_feature_store
from gsvln.navigator.environment.graph import BatchedNavGraph
from gsvln.navigator.environment.state import NavState
from gsvln.navigator.model.interface import NavigationPolicy
from gsvln.navigator.model.state import PolicyOutput
from gsvln.navigator.model.text import InstructionTokenizer
from gsvln.shared.graphs import Graph


@dataclass(frozen=True)
class Navigator:
    """Everything that a rollout needs in a set of scans."""

    policy: NavigationPolicy
    tokenizer: InstructionTokenizer
    graph: BatchedNavGraph
    feature_store: FeatureStore

    @staticmethod
    def from_maps(
        policy: NavigationPolicy,
        tokenizer: InstructionTokenizer,
        graphs: Sequence[Graph],
        maps: Path,
        device: torch.device,
    ) -> "Navigator":
        """Load the records that `policy` reads, reduced by its PCAs, and move it to `device`.

        Args:
            policy: A calibrated policy.
            tokenizer: The tokenizer of its text encoder.
            graphs: The navigation graphs of the scans.
            maps: The directory of their shards.
            device: The device on which rollouts run.
        """
        policy = policy.to(device)
        feature_store = load_feature_store(maps, graphs, policy.reads, device, policy.pca)
        return Navigator(policy, tokenizer, BatchedNavGraph(graphs, device), feature_store)

    def initialize_state(self, episodes: Sequence[Episode]) -> Any:
        """Encode the instructions of `episodes`, and return the policy's state for one rollout of them."""
        token_ids = self.tokenizer.encode_batch(episodes).to(self.graph.device)
        return self.policy.create_state(self.policy.encode_instructions(token_ids), self.graph.degree)

    def predict_step(self, state: Any, nav: NavState) -> PolicyOutput:
        """Predict the action logits at the current viewpoints of `nav`, and update `state` in place."""
        features = self.feature_store.gather_features(nav.topological_map.current_node)
        return self.policy.predict_step(state, nav, features)
