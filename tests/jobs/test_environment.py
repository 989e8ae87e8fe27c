"""`gsvln.Environment`, and `gsvln.Agent.walk` in it."""

import json
import math
import os
import pickle
import runpy
import shutil
from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gsvln import Agent, Environment, UserError
from gsvln.navigator.environment.tasks import TASKS
from gsvln.navigator.evaluation import metrics
from gsvln.preprocess.query.description import VisibleObject, describe_surroundings
from gsvln.shared.data import DataDirectory
from gsvln.shared.files import compute_fingerprint, read_json, write_json
from gsvln.shared.store import Shard

EXAMPLES = Path(__file__).parents[2] / "examples"
CUSTOM_POLICY = """
from torch import nn
from gsvln.navigator.extend import NavigationPolicy, PolicyOutput

class LinearPolicy(NavigationPolicy):
    def __init__(self, text, config, task, feature_dim):
        super().__init__(text, config, task, feature_dim)
        self.head = nn.Linear(config.components, 1)

    def predict_action(self, inputs, state):
        scores = self.head(inputs.actions.features)[..., 0]
        scores[:, 0] -= 1  # so that the untrained policy moves
        return PolicyOutput(inputs.convert_action_scores(scores)), state
"""


def run_oracle(env, episode_ids):
    """Follow the ground-truth paths of `episode_ids`, and select their targets."""
    for episode_id in episode_ids:
        env.reset(episode_id)
        path, target = env.reference()
        for viewpoint in path[1:]:
            assert not env.step(viewpoint).done
        assert env.step(None, target).done


def read_trajectories(env, directory):
    env.write(directory / "predictions.json", partial=True)
    return read_json(directory / "predictions.json")


@pytest.fixture
def shard_reads(monkeypatch):
    """Return a list that records the (array name, rows) of every read from a shard."""
    reads = []
    read_array = Shard.read_array

    def record_read(shard, tier, name, *rows):
        reads.append((name, *rows))
        return read_array(shard, tier, name, *rows)

    monkeypatch.setattr(Shard, "read_array", record_read)
    return reads


@pytest.mark.parametrize("task", TASKS)
def test_the_ground_truth_scores_100_as_in_the_score_command(task, houses, gsvln, tmp_path):
    env = Environment(houses.data, task=task, answers=True)
    run_oracle(env, env.ids)
    env.write(tmp_path / "predictions.json")
    _, output, _ = gsvln("score", tmp_path / "predictions.json", "--data", houses.data, "--task", task, "--json")
    scores = json.loads(output)
    assert scores == env.scores()
    assert scores["sr"] == scores["ndtw"] == scores.get("rgs", 100) == 100


def test_the_ground_truth_of_the_real_splits_scores_100(samples):
    for task in ("r2r", "reverie"):
        env = Environment(samples / "vln", task=task, answers=True)
        run_oracle(env, env.ids)
        assert env.scores()["sr"] == 100


def assert_walk_matches_eval(gsvln, run, agent, env, tmp_path):
    assert gsvln("eval", "--run", run)[0] == 0
    for episode_id in env.ids[::7][:12]:
        agent.walk(env, env.reset(episode_id))
    entries = read_trajectories(env, tmp_path)
    expected_entries = read_json(run / "val_unseen.json")
    assert all(entry in expected_entries for entry in entries)
    assert any(len(entry["trajectory"]) > 1 for entry in entries)


@pytest.mark.parametrize("task", TASKS)
def test_walk_gives_the_trajectories_of_eval(task, command, houses, house_maps, gsvln, tmp_path):
    run = tmp_path / "run"
    assert gsvln(*command(run, "--maps", house_maps, "--task", task, "--budget.steps=12"))[0] == 0
    assert_walk_matches_eval(gsvln, run, Agent(run), Environment(houses.data, house_maps, task), tmp_path)


def test_walk_runs_a_custom_policy_that_is_trusted(command, houses, noise_maps, gsvln, monkeypatch, tmp_path):
    (tmp_path / "walk_plugin.py").write_text(CUSTOM_POLICY)
    monkeypatch.syspath_prepend(tmp_path)
    import_path = "walk_plugin:LinearPolicy"
    run = tmp_path / "run"
    assert gsvln(*command(run, "--model.policy", import_path, "--budget.steps=2"))[0] == 0
    copied_run = shutil.copytree(run, tmp_path / "copy")
    env = Environment(houses.data, noise_maps)
    with pytest.raises(UserError, match=import_path):
        Agent(copied_run).walk(env, env.reset())
    assert_walk_matches_eval(gsvln, run, Agent(copied_run, trust=[import_path]), env, tmp_path)


def test_walk_reads_only_the_viewpoints_of_its_trajectory(trained, houses, noise_maps, shard_reads, tmp_path):
    agent = Agent(trained)
    warmup_env = Environment(houses.data, noise_maps)
    agent.walk(warmup_env, warmup_env.reset(0))  # The first call validates the shards.
    env = Environment(houses.data, noise_maps)
    shard_reads.clear()
    agent.walk(env, env.reset(0))
    [entry] = read_trajectories(env, tmp_path)
    visited_nodes = {houses.graph("house1").node(viewpoint) for viewpoint, _, _ in entry["trajectory"]}
    assert {rows for name, rows in shard_reads if name == "view_clip"} == visited_nodes


def test_walk_rejects_an_unsuitable_environment_or_observation(trained, houses, noise_maps):
    agent = Agent(trained)
    for env, message in [
        (Environment(houses.data), "needs an environment with maps"),
        (Environment(houses.data, noise_maps, "r4r"), "trained on R2R"),
    ]:
        with pytest.raises(UserError, match=message):
            agent.walk(env, env.reset())
    env = Environment(houses.data, noise_maps)
    with pytest.raises(UserError, match="first observation"):
        agent.walk(env, env.step(env.reset().candidates[0].viewpoint))


def test_an_observation_has_no_ground_truth(houses, noise_maps):
    env = Environment(houses.data, noise_maps, "reverie")
    obs = env.reset(0)
    assert not {"id", "path", "target", "goal"} & {field.name for field in fields(obs)}
    assert env.ids[0] not in repr(obs)
    for reveal_answer in (env.reference, env.get_teacher_action):
        with pytest.raises(UserError, match="hidden"):
            reveal_answer()


def test_an_agent_moves_only_along_observed_edges(houses):
    env = Environment(houses.data, task="reverie")
    obs = env.reset(0)
    graph = houses.graph(obs.scan)
    start = graph.node(obs.viewpoint)
    route = [graph.viewpoints[node] for node in graph.find_shortest_path(start, graph.distances_m[start].argmax())]
    for action in (route[-1], route[1:]):
        with pytest.raises(UserError, match="seen"):
            env.step(action)
    assert env.step(obs.candidates[0].viewpoint).moves_left == obs.moves_left - 1
    with pytest.raises(UserError, match="have not ended"):
        env.scores()


def test_a_route_sets_the_heading_and_staying_keeps_it(houses):
    env = Environment(houses.data)
    first_obs = env.reset(0)
    candidate = first_obs.candidates[0]
    obs = env.step(candidate.viewpoint)
    assert obs.heading == pytest.approx(candidate.view % 12 * math.pi / 6)
    for action in (candidate.viewpoint, [first_obs.viewpoint, candidate.viewpoint]):
        next_obs = env.step(action)
        assert next_obs.heading == obs.heading
        assert next_obs.moves_left == obs.moves_left - 1
        obs = next_obs


@given(st.lists(st.integers(0, 99), min_size=20, max_size=20))
def test_random_jumps_respect_the_step_limit_and_the_graph(houses, tmp_path_factory, choices):
    env = Environment(houses.data)
    obs = env.reset(choices[0] % len(env))
    graph = houses.graph(obs.scan)
    start_m = graph.positions_m[graph.node(obs.viewpoint)]
    observed_viewpoints = []
    while not obs.done:
        assert obs.position_m == pytest.approx(graph.positions_m[graph.node(obs.viewpoint)] - start_m)
        observed_viewpoints += [candidate.viewpoint for candidate in obs.candidates]
        obs = env.step(observed_viewpoints[choices.pop() % len(observed_viewpoints)])
    assert len(choices) == 20 - 16
    [entry] = read_trajectories(env, tmp_path_factory.mktemp("jumps"))
    graph.validate_path([graph.node(viewpoint) for viewpoint, _, _ in entry["trajectory"]])


@pytest.mark.parametrize(("task", "metric"), [("r2r", "spl"), ("r4r", "ndtw"), ("reverie", "spl")])
def test_the_teacher_is_optimal(houses, task, metric):
    env = Environment(houses.data, task=task, answers=True)
    for obs in env:
        while not obs.done:
            obs = env.step(env.get_teacher_action())
    assert env.scores()[metric] == pytest.approx(100)


def test_the_teacher_reaches_the_goal_after_a_wrong_move(houses):
    env = Environment(houses.data, answers=True)
    for obs in env:
        path, _ = env.reference()
        detours = [candidate.viewpoint for candidate in obs.candidates if candidate.viewpoint not in path]
        obs = env.step(detours[0] if detours else path[1])
        while not obs.done:
            obs = env.step(env.get_teacher_action())
        assert obs.viewpoint == path[-1]


def test_the_teacher_follows_the_path_even_if_it_was_not_asked_at_earlier_steps(houses):
    env = Environment(houses.data, task="r4r", answers=True)
    for _ in env:
        path, _ = env.reference()
        for viewpoint in path[1:-1]:
            env.step(viewpoint)
        assert env.get_teacher_action() == path[-1]
        assert env.get_teacher_action() == path[-1]


def test_a_test_split_has_no_teacher(data):
    records = read_json(data / "annotations" / "R2R_val_seen.json")
    write_json(data / "annotations" / "R2R_test.json", [record | {"path": record["path"][:1]} for record in records])
    env = Environment(data, split="test", answers=True)
    env.reset()
    with pytest.raises(UserError, match="no ground-truth paths"):
        env.get_teacher_action()


@pytest.mark.parametrize("has_maps", [True, False])
def test_an_unpickled_environment_continues_its_episode_independently(houses, noise_maps, has_maps):
    env = Environment(houses.data, noise_maps if has_maps else None, "reverie", answers=True)
    run_oracle(env, env.ids[:2])
    scores = env.scores(partial=True)
    env.reset(2)
    assert env.step(env.get_teacher_action()).objects is not None  # This also fills the loader's caches.
    copy = pickle.loads(pickle.dumps(env))
    assert copy.scores(partial=True) == scores
    obs, copied_obs = (instance.step(instance.get_teacher_action()) for instance in (env, copy))
    assert copied_obs == obs
    np.testing.assert_array_equal(copied_obs.objects.ids, obs.objects.ids)


def test_a_pickled_observation_is_small_and_has_no_ground_truth(houses, noise_maps, monkeypatch, tmp_path):
    monkeypatch.chdir(noise_maps.parent)
    env = Environment(houses.data, noise_maps.name, "reverie", answers=True)
    episode_id = next(episode_id for episode_id in env.ids if env.reset(episode_id) and len(env.reference()[0]) > 2)
    obs = env.reset(episode_id)
    tokens = obs.tokens
    payload = pickle.dumps(obs)
    assert len(payload) < 3000
    assert episode_id.encode() not in payload
    assert env.reference()[0][-1].encode() not in payload
    monkeypatch.chdir(tmp_path)
    assert pickle.loads(payload) == obs
    np.testing.assert_array_equal(pickle.loads(payload).tokens.view_clip, tokens.view_clip)


@pytest.mark.parametrize("make_integer", [np.int64, np.uint8, np.array, torch.tensor])
def test_array_integers_are_accepted(houses, tmp_path, make_integer):
    env = Environment(houses.data, task="reverie")
    assert env.reset(make_integer(3)) == env.reset(np.array(env.ids)[3])
    assert not env.step(np.array([env.reset(3).candidates[0].viewpoint])).done
    env.step(None, make_integer(7))
    assert read_trajectories(env, tmp_path)[0]["predObjId"] == 7


INVALID_CALLS = [
    *(("reset", (episode,)) for episode in (10**6, -(10**6), 1.0, True, None, [0], np.array([0, 1]), "no_id")),
    *(("step", (action,)) for action in (0, np.int64(0), 1.5, "", "attic", ["attic"], [], (), [None], [[]], {}, b"a")),
    *(("step", (None, object_id)) for object_id in ("lamp", 1.5, math.nan, math.inf, True, np.True_, -2, [1], {})),
    ("step", (None, np.array([1, 2]))),
    ("scores", ("yes",)),
    ("write", (None, True)),
    ("write", (".", True)),
]


@pytest.mark.parametrize(("method", "arguments"), INVALID_CALLS, ids=repr)
def test_an_invalid_argument_raises_user_error_and_changes_nothing(houses, method, arguments):
    env = Environment(houses.data, task="reverie")
    stop_immediately(env, env.ids[:1])
    obs = env.reset(1)
    with pytest.raises(UserError):
        getattr(env, method)(*arguments)
    final_obs = env.step(None)
    assert final_obs.viewpoint == obs.viewpoint
    assert final_obs.moves_left == obs.moves_left
    assert env.scores(partial=True)["episodes"] == 2


@pytest.mark.parametrize(
    "arguments",
    [{"data": None}, {"maps": 3}, {"task": ["r2r"]}, {"task": "rxr"}, {"split": 0}, {"answers": "no"}, {"clip": 1}],
    ids=repr,
)
def test_an_invalid_constructor_argument_is_named(houses, arguments):
    [name] = arguments
    with pytest.raises(UserError, match=f"^{name} must be"):
        Environment(**{"data": houses.data} | arguments)


def test_a_description_reads_only_the_current_viewpoint(houses, house_maps, shard_reads):
    obs = Environment(houses.data, house_maps, "reverie").reset(0)
    shard_reads.clear()
    assert obs.description.count("\n") >= len(obs.candidates)
    assert all(len(read) == 2 for read in shard_reads)
    assert {rows for name, rows in shard_reads if name == "view_clip"} == {houses.graph(obs.scan).node(obs.viewpoint)}


def test_a_description_gives_the_directions_of_objects_and_candidates():
    visible_objects = [
        VisibleObject("sofa", math.pi, 2.04),
        VisibleObject("door", math.pi / 2),
        VisibleObject("lamp", 0, object_id=7),
    ]
    moves = [((0, -3, 1), False), ((-1, 0, 0), True)]
    assert describe_surroundings(visible_objects, moves, math.pi / 2).splitlines() == [
        "Around you, from left to right:",
        "- door: ahead",
        "- sofa: 90° right, 2.0 m",
        "Objects that you can choose:",
        "- 7, lamp: 90° left",
        "You can go:",
        "0. 90° right, 3.0 m, 1.0 m up, towards sofa",
        "1. behind, 1.0 m, where you have been",
    ]


def test_the_llm_example_runs_to_the_step_limit(houses, house_maps):
    env = Environment(houses.data, house_maps)
    prompts = []

    def generate_reply(prompt):
        prompts.append(prompt)
        return "Way 0."

    runpy.run_path(EXAMPLES / "llm_agent.py")["walk"](env, env.ids[0], generate_reply)
    assert len(prompts) == 16
    assert env.scores(partial=True)["tl"] > 0


def test_reverie_v2_is_never_scored_with_the_boxes_of_v1(data, gsvln, monkeypatch, tmp_path):
    env = Environment(data, task="reverie", answers=True)
    run_oracle(env, env.ids)
    env.write(tmp_path / "predictions.json")
    box_fingerprint = compute_fingerprint([metrics.ObjectVisibility(DataDirectory(data)).list_scan_objects("house1")])
    monkeypatch.setitem(metrics.V1_BOXES_OF_V2, compute_fingerprint(sorted(env.ids)), box_fingerprint)
    arguments = ("score", tmp_path / "predictions.json", "--data", data, "--task=reverie", "--partial")
    assert "v2's" in gsvln(*arguments)[2]

    # Making more objects visible from one viewpoint stands in for v2's boxes.
    target_path, *_, source_path = sorted((data / "annotations/BBox").glob("house1_*"), key=os.path.getsize)
    [source_viewpoint] = read_json(source_path)
    [target_viewpoint] = read_json(target_path)
    target_path.write_text(source_path.read_text().replace(source_viewpoint, target_viewpoint))
    assert gsvln(*arguments)[0] == 0


def stop_immediately(env, episode_ids):
    for episode_id in episode_ids:
        env.reset(episode_id)
        env.step(None)


@pytest.mark.parametrize("uses_iterator", [True, False])
def test_an_agent_that_never_stops_does_not_get_the_previous_agents_scores(houses, tmp_path, uses_iterator):
    env = Environment(houses.data, answers=True)
    run_oracle(env, env.ids)
    for observation in env if uses_iterator else map(env.reset, env.ids):
        env.step(observation.candidates[0].viewpoint)
    for read_results in (env.scores, lambda partial: env.write(tmp_path / "predictions.json", partial)):
        for partial in (False, True):
            with pytest.raises(UserError, match="earlier passes are excluded"):
                read_results(partial)


@pytest.mark.parametrize("subset", [slice(3), slice(-1, None)])
def test_a_second_agents_subset_is_scored_without_the_first_agents_trajectories(houses, subset):
    env = Environment(houses.data, answers=True)
    run_oracle(env, env.ids)
    assert env.scores()["sr"] == 100
    stop_immediately(env, env.ids[subset])
    scores = env.scores(partial=True)
    assert scores["episodes"] == len(env.ids[subset])
    assert scores["tl"] == 0
    assert env.scores(all_passes=True)["episodes"] == len(env)


def test_retries_and_intermediate_scores_do_not_start_a_pass(houses):
    env = Environment(houses.data, answers=True)
    for episode_id in env.ids[:3]:
        stop_immediately(env, [episode_id])
        run_oracle(env, [episode_id])
        scores = env.scores(partial=True)
    assert scores["episodes"] == 3
    assert scores["sr"] == 100
    env.start_pass()
    stop_immediately(env, env.ids[3:5])
    assert env.scores(partial=True)["episodes"] == 2
