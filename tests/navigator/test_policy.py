"""Tests of which inputs reach a policy's prediction, for the built-in policy and for the example of a custom one."""

import copy
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from gsvln.navigator.config import PRESETS, SURROUNDINGS, TrainConfig
from gsvln.navigator.data.episodes import Episode
from gsvln.navigator.data.feature_store import FeatureStore
from gsvln.navigator.environment.actions import STOP
from gsvln.navigator.environment.graph import BatchedNavGraph
from gsvln.navigator.environment.tasks import TASKS
from gsvln.navigator.evaluation.inference import predict_trajectories, trace_trajectories
from gsvln.navigator.evaluation.tracing import StepTrace, build_trajectory
from gsvln.navigator.model.factory import build_policy
from gsvln.navigator.model.pca import Pca
from gsvln.navigator.model.text import InstructionTokenizer
from gsvln.navigator.model.word_index import UNKNOWN_WORD, WordIndex
from gsvln.navigator.rollout import run_rollout
from gsvln.navigator.training import objectives
from gsvln.shared.errors import UserError
from gsvln.shared.graphs import Graph
from gsvln.shared.records.tokens import LEVELS, InstanceTokens, Views2d
from tests.helpers.fakes import write_random_shards
from tests.helpers.policies import (
    CPU,
    EXAMPLE_CONFIG,
    TINY_CONFIG,
    build_navigator,
    find_text_directory,
    run_greedy_rollout,
)

MIN_GRADIENT = 1e-5  # In float32, rounding leaves far less where the true gradient is zero.

for_all_policies_and_tasks = pytest.mark.parametrize(
    ("task", "config"),
    [
        pytest.param(task, config, id=f"{task}-{name}")
        for task in TASKS
        for name, config in {"builtin": TINY_CONFIG, "custom": EXAMPLE_CONFIG}.items()
    ],
)


@pytest.fixture(scope="module")
def make_navigator(houses, noise_maps):
    return partial(build_navigator, houses, noise_maps)


def predict_episode(navigator, episode):
    """Return the logits of every step, the path, and the selected object."""
    [trajectory] = predict_trajectories(navigator, [episode])
    logits = [step.policy_output.logits.tolist() for step in run_greedy_rollout(navigator, [episode])]
    return logits, trajectory.path, trajectory.object_id


def find_moving_episodes(navigator, episodes):
    """Return 3 to 5 episodes in which the agent moves, with their visited nodes and their observed nodes."""
    matches = []
    for episode in episodes:
        graph = run_greedy_rollout(navigator, [episode])[-1].nav.topological_map
        if graph.is_visited.sum() > 1:
            matches.append((episode, graph.nodes[graph.is_visited].numpy(), graph.nodes[graph.is_observed].numpy()))
    assert len(matches) >= 3
    return matches[:5]


def randomize_features(navigator, preserved_nodes):
    """Return a copy of `navigator` with random records at all nodes but `preserved_nodes`."""
    store = navigator.feature_store
    records = {record_type: record.map_arrays(torch.clone) for record_type, record in store.records.items()}
    for record_type, record in records.items():
        for array in vars(record).values():
            offsets = store.offsets.get(record_type, torch.arange(len(array) + 1))
            row_nodes = torch.arange(len(offsets) - 1).repeat_interleave(offsets.diff())
            rows = (~torch.isin(row_nodes, torch.tensor(preserved_nodes))).nonzero()[:, 0]
            array[rows] = (5 * torch.rand(array[rows].shape)).to(array.dtype)
    return replace(navigator, feature_store=FeatureStore(records, store.offsets))


@for_all_policies_and_tasks
def test_predictions_ignore_the_maps_of_unvisited_viewpoints(make_navigator, task, config):
    navigator, episodes = make_navigator(task, config)
    for episode, visited_nodes, _ in find_moving_episodes(navigator, episodes):
        expected = predict_episode(navigator, episode)
        assert predict_episode(randomize_features(navigator, visited_nodes), episode) == expected
        assert predict_episode(randomize_features(navigator, visited_nodes[:1]), episode) != expected


@for_all_policies_and_tasks
def test_predictions_ignore_unobserved_edges_and_positions(make_navigator, task, config):
    navigator, episodes = make_navigator(task, config)
    [graph] = navigator.graph.graphs
    nodes = np.arange(len(graph.viewpoints))
    rng = np.random.default_rng(0)
    for episode, visited_nodes, observed_nodes in find_moving_episodes(navigator, episodes):
        poses = graph.world_from_camera.copy()
        poses[~np.isin(nodes, observed_nodes), :3, 3] += rng.normal(0, 4, (len(nodes) - len(observed_nodes), 3))
        is_unvisited = ~np.isin(nodes, visited_nodes)
        is_toggled = np.triu(np.outer(is_unvisited, is_unvisited) & (rng.random(graph.adjacent.shape) < 0.5), 1)
        modified_graph = Graph(graph.scan, graph.viewpoints, poses, graph.adjacent ^ is_toggled ^ is_toggled.T)
        logits, *trajectory = predict_episode(replace(navigator, graph=BatchedNavGraph([modified_graph], CPU)), episode)
        expected_logits, *expected_trajectory = predict_episode(navigator, episode)
        assert trajectory == expected_trajectory
        # The maximum degree sets the padding, and so the order of some sums.
        torch.testing.assert_close(logits, expected_logits, atol=1e-4, rtol=0)


@for_all_policies_and_tasks
def test_predictions_ignore_the_ground_truth(make_navigator, task, config):
    navigator, episodes = make_navigator(task, config)
    for episode, _, _ in find_moving_episodes(navigator, episodes):
        expected = predict_episode(navigator, episode)
        for path in (episode.path[:1], (episode.path[0], 3, 1, 4)):
            assert predict_episode(navigator, replace(episode, path=path, target=7)) == expected


def test_only_reverie_depends_on_the_objects_tier(make_navigator, houses, tmp_path):
    navigator, episodes = make_navigator()
    maps_without_objects = write_random_shards(houses, tmp_path, objects=False)
    navigator_without_objects, _ = build_navigator(houses, maps_without_objects)
    for episode in episodes[:6]:
        assert predict_episode(navigator_without_objects, episode) == predict_episode(navigator, episode)
    with pytest.raises(UserError, match=r"no objects.*make maps"):
        build_navigator(houses, maps_without_objects, "reverie")


@for_all_policies_and_tasks
def test_a_trajectory_does_not_depend_on_its_batch(make_navigator, task, config):
    navigator, episodes = make_navigator(task, config, max_steps=15)
    batched = {trajectory.episode.id: trajectory for trajectory in predict_trajectories(navigator, episodes)}
    assert batched == {episode.id: next(predict_trajectories(navigator, [episode])) for episode in episodes}
    for trajectory in batched.values():
        navigator.graph.graphs[0].validate_path(trajectory.path)


@for_all_policies_and_tasks
@torch.no_grad()
def test_replay_reproduces_the_logits_of_the_rollout(make_navigator, task, config):
    navigator, episodes = make_navigator(task, config, max_steps=8)
    steps = run_greedy_rollout(navigator, episodes)
    state = navigator.initialize_state(episodes)
    output = navigator.policy.replay_steps(state, [step.nav for step in steps], navigator.feature_store)
    assert len(steps) > 1
    for step, logits in zip(steps, output.logits.split([len(step.action) for step in steps]), strict=True):
        expected_logits = step.policy_output.logits
        torch.testing.assert_close(logits[:, : expected_logits.shape[1]], expected_logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("config", [replace(TINY_CONFIG, levels=(SURROUNDINGS,)), EXAMPLE_CONFIG])
@torch.no_grad()
def test_a_flipped_episode_equals_an_episode_in_a_reflected_house(make_navigator, config):
    navigator, episodes = make_navigator(config=config)
    [graph] = navigator.graph.graphs
    poses = graph.world_from_camera * np.array([-1, 1, 1, 1])[:, None]
    views = (
        navigator.feature_store.records[Views2d].view_clip.unflatten(1, (3, 12))[:, :, -torch.arange(12)].flatten(1, 2)
    )
    instances = navigator.feature_store.records[InstanceTokens]
    reflection = torch.tensor([-1, 1, 1])
    instances = replace(
        instances,
        instance_centres_m=instances.instance_centres_m * reflection,
        instance_directions=instances.instance_directions * reflection,
    )
    reflected_navigator = replace(
        navigator,
        graph=BatchedNavGraph([replace(graph, world_from_camera=poses)], CPU),
        feature_store=replace(navigator.feature_store, records={Views2d: Views2d(views), InstanceTokens: instances}),
    )
    reflected_episodes = [replace(episode, heading=-episode.heading) for episode in episodes]
    expected_step = run_greedy_rollout(reflected_navigator, reflected_episodes)[0]

    policy = navigator.policy.eval()
    text = policy.encode_instructions(navigator.tokenizer.encode_batch(episodes))
    state = policy.create_state(text, navigator.graph.degree, mirrored=torch.ones(len(episodes), dtype=torch.bool))
    step = next(run_rollout(navigator, episodes, state))
    torch.testing.assert_close(step.policy_output.logits, expected_step.policy_output.logits)


@pytest.mark.parametrize(("text", "flipped_text"), [("go left", "go right"), ("go right", "go left")])
def test_a_flip_swaps_the_tokens_left_and_right(text, flipped_text):
    tokenizer = InstructionTokenizer(find_text_directory())
    flipped_ids = tokenizer.mirrored_ids[tokenizer.encode_text(text, "text")]
    assert flipped_ids.tolist() == tokenizer.encode_text(flipped_text, "flipped text")


@pytest.mark.parametrize(
    ("config", "uses_bfloat16"), [(TINY_CONFIG, False), (TINY_CONFIG, True), (PRESETS["small"].model, False)]
)
def test_every_parameter_gets_a_gradient(make_navigator, config, uses_bfloat16):
    navigator, episodes = make_navigator("reverie", config, max_steps=15)
    mlm_head = objectives.MlmHead(navigator.policy)
    rng = np.random.default_rng(0)
    batch = objectives.TrainingBatch.from_episodes(episodes, navigator.tokenizer, TrainConfig(), rng)
    with torch.autocast("cpu", torch.bfloat16, enabled=uses_bfloat16):
        pretraining_losses = objectives.compute_pretraining_losses(navigator, mlm_head, batch)
        finetuning_losses = objectives.compute_finetuning_losses(navigator, batch, TrainConfig())
    assert set(pretraining_losses) == {"action", "grounding", "mlm"}
    sum([*pretraining_losses.values(), *finetuning_losses.values()]).backward()
    untrained_names = [
        name
        for name, parameter in (*navigator.policy.named_parameters(), *mlm_head.named_parameters())
        if parameter.requires_grad
        and (parameter.grad is None or not MIN_GRADIENT < parameter.grad.abs().max() < torch.inf)
    ]
    assert untrained_names == []


@pytest.mark.parametrize(
    "head_name",
    [
        "views_mlt.score",
        "memory_mlt.score",
        "gate",
        "objects_mlt.score",
        *(f"level_mlts.{level}.score" for level in LEVELS),
        "landmarks.score",
    ],
)
def test_every_head_affects_the_trajectories(make_navigator, head_name):
    navigator, episodes = make_navigator("reverie")
    modified_navigator = replace(navigator, policy=copy.deepcopy(navigator.policy))
    modified_navigator.policy.get_submodule(head_name).weight.detach().mul_(-20)
    assert list(predict_trajectories(navigator, episodes)) != list(predict_trajectories(modified_navigator, episodes))


@pytest.mark.parametrize("level", LEVELS)
def test_a_level_reads_only_its_record(make_navigator, level):
    navigator, episodes = make_navigator(config=replace(TINY_CONFIG, levels=(level,)))
    assert list(navigator.feature_store.records) == [Views2d, LEVELS[level]]
    original_prediction = predict_episode(navigator, episodes[0])
    getattr(navigator.feature_store.records[LEVELS[level]], f"{level}_geometry").add_(1)
    assert predict_episode(navigator, episodes[0]) != original_prediction


@pytest.mark.parametrize("config", [TINY_CONFIG, EXAMPLE_CONFIG])
def test_the_no_map_control_reads_only_the_2d_views(make_navigator, config):
    navigator, episodes = make_navigator(config=replace(config, levels=()))
    assert list(navigator.feature_store.records) == [Views2d]
    assert len(list(predict_trajectories(navigator, episodes))) == len(episodes)


def test_the_word_index_finds_single_token_and_multi_token_words():
    tokenizer = InstructionTokenizer(find_text_directory())
    word_index = WordIndex()
    word_index.set_words(["sofa", "bath", "bathtub"], tokenizer)
    encoding = tokenizer.tokenizer.encode("Bathtub, bath, elephant, sofa", add_special_tokens=False)
    assert encoding.tokens == ["bath", "##tub", ",", "bath", ",", "elephant", ",", "sofa"]
    expected_indices = [2, UNKNOWN_WORD, UNKNOWN_WORD, 1, UNKNOWN_WORD, UNKNOWN_WORD, UNKNOWN_WORD, 0]
    assert word_index(torch.tensor([encoding.ids]))[0].tolist() == expected_indices


def test_pca_selects_the_axes_of_highest_variance():
    torch.manual_seed(0)
    vectors = 5 + torch.randn(4000, 8) * torch.tensor([0.01, 3, 0.01, 0.01, 1, 0.01, 0.01, 0.01])
    pca = Pca(8, 2)
    pca.fit_projection(vectors)
    assert pca.basis.abs().argmax(1).tolist() == [1, 4]
    assert pca(vectors).mean(0).abs().max() < 1e-3
    assert pca(vectors).var() == pytest.approx(1, rel=0.01)


@for_all_policies_and_tasks
def test_only_r4r_may_revisit_a_node(make_navigator, task, config):
    second_step = run_greedy_rollout(*make_navigator(task, config))[1]
    may_revisit_start = second_step.policy_output.logits[:, STOP + 1].isfinite()
    assert may_revisit_start.eq(task == "r4r").all()


def test_instructions_are_not_truncated_and_have_a_length_limit():
    tokenizer = InstructionTokenizer(find_text_directory())
    episode = Episode("7_0", "scan", "go " * 300, (0,), 0.0)
    assert tokenizer.encode_batch([episode]).count_nonzero() == 302
    with pytest.raises(UserError, match="7_0 has 602 tokens"):
        tokenizer.validate_episodes([replace(episode, instruction="go " * 600)], "train")


def test_the_base_preset_has_at_most_35_million_parameters():
    policy = build_policy(PRESETS["base"].model, TASKS["reverie"], 512, find_text_directory(), pretrained=False)
    parameters = [*policy.parameters(), *objectives.MlmHead(policy).parameters()]
    assert sum(parameter.numel() for parameter in parameters) <= 35e6


def test_a_trajectory_expands_jumps_and_backtracks_to_the_best_stop():
    """Slots 0 to 3 are nodes 10 to 13, on the line 2, 1, 0, 3. The agent moves to 1 and 2, then jumps to 3."""
    predecessors = [[0, 0, 1, 0], [1, 1, 1, 0], [1, 2, 2, 0], [3, 0, 1, 3]]
    stop_probabilities = [0.1, 0.4, 0.2, 0.3]
    traces = [
        StepTrace(slot, np.arange(10, 14), np.array(predecessors[slot]), np.array([probability]), 50 + slot)
        for slot, probability in enumerate(stop_probabilities)
    ]
    episode = Episode("0", "scan", "", (10,), 0.0)
    without_backtracking = build_trajectory(episode, traces, False)
    assert without_backtracking.path == (10, 11, 12, 11, 10, 13)
    assert without_backtracking.object_id == 53
    with_backtracking = build_trajectory(episode, traces, True)
    assert with_backtracking.path == (10, 11, 12, 11, 10, 13, 10, 11)
    assert with_backtracking.object_id == 51


@pytest.mark.parametrize("task", ["r2r", "r4r"])
def test_only_r4r_does_not_backtrack_to_its_best_stop(make_navigator, task):
    navigator, episodes = make_navigator(task)

    def suppress_stop(module, inputs, output):
        output.logits[:, STOP] -= 20

    navigator.policy.register_forward_hook(suppress_stop)
    backtrack_count = 0
    for trajectory, traces in trace_trajectories(navigator, episodes):
        best_trace = traces[np.argmax([trace.probabilities[STOP] for trace in traces])]
        final_trace = traces[-1] if task == "r4r" else best_trace
        assert trajectory.path[-1] == final_trace.nodes[final_trace.current_slot]
        backtrack_count += best_trace.current_slot != traces[-1].current_slot
    assert backtrack_count > 0
