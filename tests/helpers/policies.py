"""Untrained navigators in the synthetic houses, for tests of properties that do not depend on the weights."""

from dataclasses import replace

import torch

from gsvln.navigator.agent import Navigator
from gsvln.navigator.config import SURROUNDINGS, ModelConfig
from gsvln.navigator.data.feature_store import load_feature_store
from gsvln.navigator.environment.tasks import TASKS, load_split
from gsvln.navigator.model.factory import build_policy
from gsvln.navigator.model.text import InstructionTokenizer
from gsvln.navigator.model.word_index import WordVectors, list_frequent_words
from gsvln.navigator.rollout import run_rollout
from gsvln.shared import weights
from gsvln.shared.records.tokens import LEVELS
from tests.helpers.fakes import FEATURE_DIM

CPU = torch.device("cpu")
TINY_CONFIG = ModelConfig(
    text_layers=1, width=32, layers=1, memory_layers=1, level_layers=1, components=16, levels=(*LEVELS, SURROUNDINGS)
)
EXAMPLE_POLICY = "examples.new_policy:TransformerPolicy"
EXAMPLE_CONFIG = replace(TINY_CONFIG, policy=EXAMPLE_POLICY, levels=(SURROUNDINGS,))


def find_text_directory():
    return weights.find_weights(weights.MINILM, weights.TEXT_FILES).path.parent


def build_navigator(data, maps, task="r2r", config=TINY_CONFIG, max_steps=4):
    """Return a calibrated navigator in the unseen house of `data`, and about 24 of its episodes."""
    torch.manual_seed(1)
    task = replace(TASKS[task], max_decisions=max_steps)
    graphs = [data.graph("house1")]
    policy = build_policy(config, task, FEATURE_DIM, find_text_directory(), pretrained=False)
    tokenizer = InstructionTokenizer(find_text_directory())
    episodes = load_split(data, task, "val_unseen")
    words = list_frequent_words(episode.instruction for episode in episodes)
    vectors = torch.randn(len(words), FEATURE_DIM, generator=torch.Generator().manual_seed(0))
    sample = load_feature_store(maps, graphs, policy.reads, CPU)
    policy.calibrate_buffers(sample, WordVectors(words, vectors), tokenizer)
    return Navigator.from_maps(policy, tokenizer, graphs, maps, CPU), episodes[:: len(episodes) // 24]


@torch.no_grad()
def run_greedy_rollout(navigator, episodes):
    navigator.policy.eval()
    return list(run_rollout(navigator, episodes, navigator.initialize_state(episodes)))
