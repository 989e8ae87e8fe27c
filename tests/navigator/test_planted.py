"""Tests that a signal planted in one input is learned, and generalizes to an unseen scan.

A scan consists of forks: a start node with one branch 2 m to either side. All inputs but the signal are noise.
"""

from dataclasses import replace

import numpy as np
import pytest
import torch

from gsvln.navigator.agent import Navigator
from gsvln.navigator.config import PRESETS, SURROUNDINGS, Budget, NavigatorConfig, SpeakerConfig
from gsvln.navigator.data.episodes import Episode
from gsvln.navigator.data.feature_store import load_feature_store
from gsvln.navigator.environment.graph import BatchedNavGraph
from gsvln.navigator.environment.tasks import TASKS
from gsvln.navigator.evaluation.inference import predict_trajectories
from gsvln.navigator.model.factory import build_policy
from gsvln.navigator.model.text import InstructionTokenizer
from gsvln.navigator.model.word_index import WordVectors, calibrate_model
from gsvln.navigator.speaker.model import Speaker
from gsvln.navigator.speaker.trainer import SPECIAL_TOKENS, SpeakerTrainer
from gsvln.navigator.training.distributed import DistributedContext
from gsvln.navigator.training.trainer import Trainer
from gsvln.shared.geometry import normalize_vectors
from gsvln.shared.graphs import Graph
from gsvln.shared.store import TierData, write_shard
from gsvln.shared.store.directory import get_shard_path
from tests.helpers.fakes import FEATURE_DIM
from tests.helpers.policies import CPU, EXAMPLE_POLICY, find_text_directory
from tests.helpers.synthetic import make_random_tokens

FORK_COUNT = 120
MODEL_CONFIG = replace(
    PRESETS["small"].model, width=32, components=FEATURE_DIM, level_layers=1, feature_noise=0.3, feature_dropout=0
)
TRAIN_CONFIG = replace(
    PRESETS["small"].train, pretrain_share=1, pretrain_batch=32, rate=0.01, mirror_share=0, word_dropout=0
)
SCAN_NOUNS = {"known": ["sofa", "bed", "lamp", "sink", "desk", "oven"], "new": ["piano", "statue", "mirror", "plant"]}
NOUN_VECTORS = dict(zip([*SCAN_NOUNS["known"], *SCAN_NOUNS["new"]], np.eye(FEATURE_DIM), strict=False))
WORD_VECTORS = WordVectors(list(NOUN_VECTORS), torch.tensor(np.array([*NOUN_VECTORS.values()])).float())
SIGNAL = NOUN_VECTORS["sofa"]
BRANCH_OFFSETS_M = np.array([[2.0, 0, 0], [-2, 0, 0]])  # east, then west
BRANCH_VIEWS = (15, 21)


def plant_scene_signal(tokens, branch, nouns):
    tokens.scene_features[:] = SIGNAL * (1 - 2 * branch)


def plant_view_signal(tokens, branch, nouns):
    tokens.view_features[BRANCH_VIEWS[branch]] = SIGNAL


def plant_direction_signal(tokens, branch, nouns):
    tokens.instance_features[0] = SIGNAL
    tokens.instance_directions[0] = normalize_vectors(BRANCH_OFFSETS_M[branch])


def plant_range_signal(tokens, branch, nouns):
    """Put the same instance on both branches, nearer on the correct one."""
    tokens.instance_features[:2] = SIGNAL
    tokens.instance_directions[:2] = normalize_vectors(BRANCH_OFFSETS_M)
    tokens.instance_centres_m[:2] = BRANCH_OFFSETS_M * np.where(np.arange(2) == branch, 1, 3)[:, None]


def plant_noun_signal(tokens, branch, nouns):
    """Put the object that the instruction names at the goal, and a distractor on the opposite branch."""
    tokens.instance_features[:2] = [NOUN_VECTORS[noun] for noun in nouns]
    tokens.instance_centres_m[:2] = BRANCH_OFFSETS_M[[branch, 1 - branch]]


def write_fork_scan(scan, plant_signal, maps):
    """Write the shard of `scan` to `maps`, and return its graph and one episode for every fork."""
    rng = np.random.default_rng(len(scan))
    node_count = 3 * FORK_COUNT
    poses = np.tile(np.eye(4), (node_count, 1, 1))
    poses[1::3, :3, 3] = BRANCH_OFFSETS_M[0]
    poses[2::3, :3, 3] = BRANCH_OFFSETS_M[1]
    adjacent = np.kron(np.eye(FORK_COUNT), [[0, 1, 1], [1, 0, 0], [1, 0, 0]]).astype(bool)
    graph = Graph(scan, tuple(map(str, range(node_count))), poses, adjacent)
    tokens = []
    episodes = []
    for start in range(0, node_count, 3):
        branch = int(rng.integers(2))
        nouns = rng.choice(SCAN_NOUNS[scan], 2, replace=False)
        tokens += [make_random_tokens(rng, 3, FEATURE_DIM) for _ in range(3)]
        plant_signal(tokens[start], branch, nouns)
        episodes.append(Episode(str(start), scan, f"go to the {nouns[0]}", (start, start + 1 + branch), 0.0))
    write_shard(get_shard_path(maps, scan), scan, graph.viewpoints, graph.positions_m, TierData({}, tokens))
    return graph, episodes


def measure_unseen_accuracy(plant_signal, model_config, maps, train_config=TRAIN_CONFIG):
    """Train for 60 steps in one scan, and return the fraction of correct first moves in the unseen scan."""
    train_graph, train_episodes = write_fork_scan("known", plant_signal, maps)
    unseen_graph, unseen_episodes = write_fork_scan("new", plant_signal, maps)
    torch.manual_seed(0)
    policy = build_policy(model_config, TASKS["r2r"], FEATURE_DIM, find_text_directory(), pretrained=True)
    tokenizer = InstructionTokenizer(find_text_directory())
    sample = load_feature_store(maps, [train_graph], policy.reads, CPU)
    policy.calibrate_buffers(sample, WORD_VECTORS if model_config.match_words else None, tokenizer)
    navigator = Navigator.from_maps(policy, tokenizer, [train_graph, unseen_graph], maps, CPU)
    config = NavigatorConfig(model_config, train_config, Budget(60))
    trainer = Trainer(None, navigator, config, train_episodes, [], [], None, DistributedContext())
    while trainer.progress < 1:
        trainer.train_step()
    trajectories = predict_trajectories(navigator, unseen_episodes)
    return np.mean([trajectory.path[:2] == trajectory.episode.path for trajectory in trajectories])


@pytest.mark.parametrize(
    ("level", "plant_signal"),
    [
        ("scene", plant_scene_signal),
        ("view", plant_view_signal),
        ("instance", plant_direction_signal),
        (SURROUNDINGS, plant_range_signal),
    ],
)
def test_the_policy_learns_the_signal_in_a_level(level, plant_signal, tmp_path):
    config = replace(MODEL_CONFIG, levels=(level,), match_words=False)
    assert measure_unseen_accuracy(plant_signal, config, tmp_path) > 0.9


def test_a_custom_policy_learns_the_signal_with_dagger_and_flips(tmp_path):
    model_config = replace(MODEL_CONFIG, policy=EXAMPLE_POLICY, levels=("instance",), match_words=False)
    train_config = replace(TRAIN_CONFIG, pretrain_share=0, finetune_batch=16, mirror_share=0.5)

    def plant_2d_signal(tokens, branch, nouns):
        tokens.view_clip[BRANCH_VIEWS[branch]] = SIGNAL

    assert measure_unseen_accuracy(plant_2d_signal, model_config, tmp_path, train_config) > 0.9


def test_the_no_map_control_learns_no_signal_of_the_map(tmp_path):
    def plant_all_signals(*arguments):
        for plant_signal in (plant_scene_signal, plant_view_signal, plant_noun_signal):
            plant_signal(*arguments)

    assert measure_unseen_accuracy(plant_all_signals, replace(MODEL_CONFIG, levels=()), tmp_path) < 0.7


def test_word_matching_generalizes_to_unseen_nouns(tmp_path):
    assert measure_unseen_accuracy(plant_noun_signal, replace(MODEL_CONFIG, levels=(SURROUNDINGS,)), tmp_path) > 0.9


def test_the_speaker_names_the_side_and_the_object(tmp_path):
    def prepend_turn(episode):
        side = "right" if episode.path[1] % 3 == 1 else "left"
        return replace(episode, instruction=f"turn {side}. {episode.instruction}")

    graph, episodes = write_fork_scan("known", plant_noun_signal, tmp_path)
    episodes = list(map(prepend_turn, episodes))
    words = [*WORD_VECTORS.words, "turn", "left", "right", "go", "to", "the"]
    torch.manual_seed(0)
    speaker = Speaker(MODEL_CONFIG, TASKS["r2r"], len(words) + len(SPECIAL_TOKENS), FEATURE_DIM)
    calibrate_model(
        speaker, speaker.pca, load_feature_store(tmp_path, [graph], speaker.record_types, CPU), WORD_VECTORS
    )
    store = load_feature_store(tmp_path, [graph], speaker.record_types, CPU, speaker.pca)
    config = SpeakerConfig(steps=150, batch=32, rate=0.02, temperature=0.1)
    trainer = SpeakerTrainer(speaker, [*words, *SPECIAL_TOKENS], BatchedNavGraph([graph], CPU), store, config)
    trainer.train(episodes[:90])
    instructions = trainer.generate_instructions(episodes[90:])
    is_correct = [text == episode.instruction for text, episode in zip(instructions, episodes[90:], strict=True)]
    assert np.mean(is_correct) > 0.8
