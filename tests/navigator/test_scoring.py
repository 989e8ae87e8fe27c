"""The metrics, and the `score` command."""

import json
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gsvln.navigator.environment.tasks import TASKS, load_split
from gsvln.navigator.evaluation.baselines import predict_random_walks
from gsvln.navigator.evaluation.metrics import Scorer
from gsvln.navigator.evaluation.predictions import Trajectory, read_predictions, write_predictions
from gsvln.shared.data import DataDirectory
from gsvln.shared.files import read_json, write_json
from tests.helpers.fakes import update_json

R2R = TASKS["r2r"]
REVERIE = TASKS["reverie"]
RESULT_KEYS = ("episodes", "tl", "ne", "sr", "osr", "spl", "ndtw", "sdtw", "cls")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("navgpt_100", (100, 18.35, 7.46, 21.00, 46.00, 13.78, 32.82, 14.81, 32.82)),
        ("shortest", (2349, 9.48, 0, 100, 100, 100, 99.86, 99.86, 99.84)),
        ("random", (2349, 9.84, 9.22, 15.92, 21.12, 13.98, 33.28, 12.61, 35.76)),
        ("stop", (2349, 0, 9.48, 0, 0, 0, 22.54, 0, 18.25)),
    ],
)
def test_third_party_predictions_get_their_known_metrics(samples, gsvln, name, expected):
    path = samples / "predictions" / f"{name}.json"
    _, output, _ = gsvln("score", path, "--data", samples / "vln", "--partial", "--json")
    assert tuple(round(json.loads(output)[key], 2) for key in RESULT_KEYS) == expected


@pytest.mark.parametrize("task", TASKS)
def test_the_ground_truth_path_always_succeeds(samples, task):
    data = DataDirectory(samples / "vln")
    episodes = [episode for episode in load_split(data, TASKS[task], "val_unseen") if episode.id.endswith("_0")]
    metrics = Scorer(data, TASKS[task]).compute_metrics([Trajectory(episode, episode.path) for episode in episodes])
    assert metrics["sr"] == 100
    assert metrics["ndtw"] == 100
    if task == "r4r":
        assert metrics["spl"] == pytest.approx(50.39, abs=0.05)


def test_metrics_match_a_hand_computed_case(houses):
    episode = next(episode for episode in load_split(houses, R2R, "train") if len(episode.path) == 3)
    start, door, goal = episode.path
    first_edge_m, second_edge_m = houses.graph(episode.scan).distances_m[door, [start, goal]]
    assert second_edge_m < 3
    metrics = Scorer(houses, R2R).compute_metrics([Trajectory(episode, (start, door, start, door, goal, door))])
    length_m = 3 * first_edge_m + 2 * second_edge_m
    shortest_length_m = first_edge_m + second_edge_m
    efficiency = 100 * shortest_length_m / length_m
    expected = {"tl": length_m, "ne": second_edge_m, "sr": 100, "spl": efficiency, "cls": efficiency}
    assert {name: metrics[name] for name in expected} == pytest.approx(expected)
    assert metrics["ndtw"] == pytest.approx(100 * math.exp(-shortest_length_m / 9))


def test_reverie_success_and_grounding_are_independent(houses):
    episode = max(load_split(houses, REVERIE, "train"), key=lambda episode: len(episode.path))
    trajectories = [Trajectory(episode, episode.path, 99), Trajectory(episode, episode.path[:1], episode.target)]
    metrics = Scorer(houses, REVERIE).score_episodes(trajectories)
    assert metrics["sr"].tolist() == [100, 0]
    assert metrics["rgs"].tolist() == [0, 100]
    assert metrics["rgspl"].tolist() == [0, 100]


@given(st.integers(0, 1000))
def test_predictions_survive_a_round_trip_through_a_file(houses, tmp_path_factory, seed):
    episodes = load_split(houses, R2R, "val_seen")
    trajectories = predict_random_walks(episodes, houses, seed)
    path = tmp_path_factory.mktemp("predictions") / "predictions.json"
    write_predictions(path, trajectories, houses, R2R)
    assert read_predictions(path, episodes, houses, R2R) == trajectories


@given(st.integers(0, 1000))
def test_metrics_satisfy_their_inequalities(houses, seed):
    trajectories = predict_random_walks(load_split(houses, R2R, "val_seen"), houses, seed)
    metrics = Scorer(houses, R2R).compute_metrics(trajectories)
    assert 0 <= metrics["spl"] <= metrics["sr"] <= metrics["osr"] <= 100
    assert metrics["sdtw"] <= metrics["ndtw"] <= 100
    assert 0 < metrics["cls"] <= 100
    for name, (low, high) in metrics["intervals"].items():
        assert low <= metrics[name] <= high


@pytest.fixture
def score_entries(houses, data, gsvln, tmp_path):
    """Return a function that runs `gsvln score` on the ground truth, after applying `edit_entries` to its entries."""

    def run_command(edit_entries, *flags, task="r2r", split="val_seen"):
        episodes = load_split(houses, TASKS[task], "val_seen")
        trajectories = [Trajectory(episode, episode.path, episode.target) for episode in episodes]
        path = tmp_path / "file.json"
        write_predictions(path, trajectories, houses, TASKS[task])
        update_json(path, edit_entries)
        return gsvln("score", path, "--data", data, "--split", split, "--task", task, *flags)

    return run_command


def edit_first_entry(key, edit_value):
    return lambda entries: [entries[0] | {key: edit_value(entries[0][key])}, *entries[1:]]


@pytest.mark.parametrize(
    ("edit_entries", "message"),
    [
        (edit_first_entry("trajectory", lambda steps: steps[1:]), "episode 0_0: it does not start at"),
        (edit_first_entry("trajectory", lambda steps: []), "episode 0_0: it does not start at"),
        (edit_first_entry("trajectory", lambda steps: steps[::2]), "episode 0_0: scan house0 has no edge"),
        (edit_first_entry("trajectory", lambda steps: 3), "episode 0_0: its trajectory must be a list, got 3"),
        (edit_first_entry("instr_id", lambda episode_id: "777_0"), "episode 777_0: the split has no such"),
        (lambda entries: [*entries, entries[0]], "episode 0_0: it appears more than once"),
        (lambda entries: entries[1:], "such as 0_0"),
    ],
)
def test_an_invalid_prediction_is_rejected_with_its_episode_id(score_entries, edit_entries, message):
    status, output, messages = score_entries(edit_entries)
    assert status == 1
    assert not output
    assert message in messages


def test_partial_scores_a_subset_of_the_split(score_entries):
    assert json.loads(score_entries(lambda entries: entries[:4], "--partial", "--json")[1])["episodes"] == 4


def convert_to_duet_format(entries):
    duet_entries = []
    for entry in entries:
        viewpoints = [step[0] for step in entry["trajectory"]]
        steps = [viewpoints[:1], [], viewpoints[1:]]
        duet_entries.append({"instr_id": entry["instr_id"], "trajectory": steps, "pred_objid": str(entry["predObjId"])})
    return duet_entries


def test_the_duet_format_gets_the_same_metrics(score_entries):
    status, output, messages = score_entries(convert_to_duet_format, "--json", task="reverie")
    assert status == 0
    assert output == score_entries(list, "--json", task="reverie")[1]
    assert json.loads(output)["rgspl"] == pytest.approx(100)
    assert "not in the leaderboard's form" in messages


def test_a_test_split_is_accepted_only_in_the_leaderboard_format(score_entries, data, tmp_path):
    records = read_json(data / "annotations" / "REVERIE_val_seen.json")
    test_records = [record | {"path": record["path"][:1], "objId": None} for record in records]
    write_json(data / "annotations" / "REVERIE_test.json", test_records)
    options = {"task": "reverie", "split": "test"}
    output_path = tmp_path / "new.json"

    status, _, messages = score_entries(convert_to_duet_format, **options)
    assert status == 1
    assert "nested lists" in messages
    assert "pred_objid" in messages
    assert "Submit" not in messages
    assert f"Submit {output_path}" in score_entries(convert_to_duet_format, "--out", output_path, **options)[2]
    assert "new.json exists" in score_entries(convert_to_duet_format, "--out", output_path, **options)[2]
    assert "needs them all" in score_entries(lambda entries: entries[1:], "--partial", **options)[2]

    status, _, messages = score_entries(list, **options)
    assert status == 0
    assert "Submit" in messages
    assert read_json(output_path) == read_json(tmp_path / "file.json")


def test_an_object_under_an_unknown_key_is_rejected(score_entries):
    def rename_key(entries):
        return [{key.replace("predObjId", "pred_obj_id"): value for key, value in entry.items()} for entry in entries]

    status, _, messages = score_entries(rename_key, task="reverie")
    assert status == 1
    assert "neither predObjId nor pred_objid" in messages
    assert "pred_obj_id" in messages


def test_missing_boxes_are_named_in_both_layouts(score_entries, data):
    box_paths = sorted((data / "annotations" / "BBox").iterdir())
    merged_boxes = {path.stem: next(iter(read_json(path).values())) for path in box_paths}
    expected = score_entries(list, task="reverie")
    box_paths[0].unlink()
    assert f"{box_paths[0].name} is missing" in score_entries(list, task="reverie")[2]

    box_paths[0].parent.rename(data / "unused")
    merged_path = data / "annotations" / "BBoxes.json"
    write_json(merged_path, merged_boxes | {"other_viewpoint": {}})
    assert score_entries(list, task="reverie") == expected
    update_json(merged_path, lambda boxes: dict(list(boxes.items())[1:]))
    assert f"has no entry {box_paths[0].stem}" in score_entries(list, task="reverie")[2]
    write_json(merged_path, {key: boxes for key, boxes in merged_boxes.items() if "house1" in key})
    assert "has no box of it" in score_entries(list, task="reverie")[2]
