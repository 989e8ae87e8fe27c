"""Prediction files as other projects write them."""

import json

import pytest

from gsvln.navigator.data.episodes import NO_OBJECT
from gsvln.navigator.environment.tasks import TASKS, load_split
from gsvln.navigator.evaluation.predictions import (
    Trajectory,
    find_format_violations,
    read_predictions,
    write_predictions,
)
from gsvln.shared.errors import UserError
from gsvln.shared.files import read_json, write_json

REVERIE = TASKS["reverie"]


@pytest.fixture
def episodes(houses):
    return load_split(houses, REVERIE, "val_seen")


@pytest.fixture
def entries(houses, episodes, tmp_path):
    trajectories = [Trajectory(episode, episode.path, episode.target) for episode in episodes]
    write_predictions(tmp_path / "expected.json", trajectories, houses, REVERIE)
    return read_json(tmp_path / "expected.json")


@pytest.fixture
def read_entry(houses, episodes, entries, tmp_path):
    """Return a function that reads the first prediction with `fields` in place of its predObjId."""

    def read_with_fields(fields):
        write_json(tmp_path / "entry.json", [{key: entries[0][key] for key in ("instr_id", "trajectory")} | fields])
        return read_predictions(tmp_path / "entry.json", episodes, houses, REVERIE, partial=True)[0]

    return read_with_fields


@pytest.mark.parametrize(
    ("fields", "expected_id"),
    [
        ({"pred_objid": None, "predObjId": 0}, NO_OBJECT),
        ({"pred_objid": "0", "predObjId": 0}, 0),
        ({"pred_objid": "7", "predObjId": 7}, 7),
        ({"predObjId": 0}, 0),
        ({"predObjId": "None"}, NO_OBJECT),
        ({"predObjId": "7"}, 7),
    ],
)
def test_navillm_and_hamt_objects_are_read_and_can_be_submitted(read_entry, tmp_path, fields, expected_id):
    assert read_entry(fields).object_id == expected_id
    assert find_format_violations(tmp_path / "entry.json", REVERIE) == []


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"pred_objid": None, "predObjId": 7}, "differ: 7 and null"),
        ({"pred_objid": "7", "predObjId": 0}, 'differ: 0 and "7"'),
        ({"predObjId": "lamp"}, 'predObjId must be an integer, got "lamp"'),
        ({"predObjId": 0, "midstop": None}, "R2R-Back"),
        ({"predObjId": 0, "instr_id": None}, "entry 1: its id must be a string or an integer, got null"),
        ({"predObjId": 0, "trajectory": [{"viewpoint": "a"}]}, "a step must begin with a viewpoint id"),
    ],
)
def test_an_ambiguous_entry_is_rejected(read_entry, fields, message):
    with pytest.raises(UserError, match=message):
        read_entry(fields)


def test_a_directory_of_one_episode_files_scores_like_one_file(houses, entries, gsvln, tmp_path):
    directory = tmp_path / "predictions"
    for index, entry in enumerate(entries):
        write_json(directory / f"case_{index:03}.json", [entry] if index % 2 else entry)
    (directory / "._case_000.json").write_bytes(b"\0\5\26\7")
    (directory / "log.txt").write_text("finished")
    flags = ("--data", houses.data, "--task=reverie", "--split=val_seen", "--json")

    _, output, messages = gsvln("score", directory, *flags)
    assert output == gsvln("score", tmp_path / "expected.json", *flags)[1]
    assert "not one JSON file with a list" in messages
    gsvln("score", directory, *flags, "--out", tmp_path / "merged.json")
    assert read_json(tmp_path / "merged.json") == entries
    assert json.loads(gsvln("score", directory / "case_000.json", *flags, "--partial")[1])["episodes"] == 1

    write_json(directory / "retry.json", entries[0])
    assert f"more than once, first in {directory / 'case_000.json'}" in gsvln("score", directory, *flags)[2]


def test_an_empty_directory_is_rejected(houses, episodes, tmp_path):
    with pytest.raises(UserError, match="holds no predictions"):
        read_predictions(tmp_path, episodes, houses, REVERIE, partial=True)


def test_rxr_predictions_are_scored_and_its_annotations_are_not(data, gsvln, tmp_path):
    record = read_json(data / "annotations" / "R2R_val_seen.json")[0]
    del record["instructions"]
    annotation_path = data / "annotations" / "R2R_guide.jsonl"
    annotation_path.write_text(json.dumps(record | {"instruction_id": 500, "instruction": "Stop."}))
    flags = ("--data", data, "--split=guide", "--json")
    for entry in ({"instr_id": 500, "trajectory": record["path"]}, {"instruction_id": 500, "path": record["path"]}):
        (tmp_path / "rxr.jsonl").write_text(json.dumps(entry))
        assert json.loads(gsvln("score", tmp_path / "rxr.jsonl", *flags)[1])["sr"] == 100
    assert "has no 'trajectory'" in gsvln("score", annotation_path, *flags)[2]


@pytest.mark.parametrize(("task", "expected"), [("r2r", "EvalAI's challenge 97"), ("reverie", "YuankaiQi/REVERIE")])
def test_scoring_a_test_split_names_its_leaderboard(data, gsvln, tmp_path, task, expected):
    record = {"scan": "house0", "instr_id": "1_0", "heading": 0, "instruction": "Stop."}
    start = read_json(data / "annotations" / "R2R_val_seen.json")[0]["path"][0]
    write_json(data / "annotations" / f"{TASKS[task].dataset}_test.json", [record | {"path": [start]}])
    write_json(tmp_path / "test.json", [{"instr_id": "1_0", "trajectory": [[start, 0, 0]], "predObjId": "None"}])
    status, _, messages = gsvln("score", tmp_path / "test.json", "--data", data, "--task", task, "--split=test")
    assert status == 0
    assert expected in messages
