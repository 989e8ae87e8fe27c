"""Annotation files of other projects, and custom ones with typical mistakes."""

import json
import math
from dataclasses import replace

import pytest

from gsvln.navigator.data.annotations import read_episodes
from gsvln.navigator.environment.tasks import TASKS, load_episodes, load_split
from gsvln.shared.data import DataDirectory
from gsvln.shared.errors import UserError
from gsvln.shared.files import read_json, write_json
from tests.helpers.fakes import update_json

R2R = TASKS["r2r"]
REVERIE = TASKS["reverie"]


@pytest.fixture
def records(houses):
    return read_json(houses.data / "annotations" / "R2R_val_seen.json")


@pytest.fixture
def write_records(tmp_path):
    def write_lines(*records):
        path = tmp_path / "records.jsonl"
        path.write_text("\n".join(map(json.dumps, records)))
        return path

    return write_lines


@pytest.fixture
def load_custom(houses, records, write_records):
    """Return a function that loads one minimal custom record with additional fields."""

    def load_record(fields):
        record = {"scan": records[0]["scan"], "start": records[0]["path"][0], "instruction": "Stop."}
        return load_episodes(write_records(record | fields), houses, R2R)[0]

    return load_record


def make_round_trip(record):
    return record | {"path": record["path"] + record["path"][-2::-1]}


def keep_path_ends(record):
    return record | {"path": [record["path"][0], record["path"][-1]]}


@pytest.mark.parametrize("task", ["r2r", "r4r"])
@pytest.mark.parametrize("fields", [{"midstop": "viewpoint"}, {}])
def test_r2r_back_is_rejected_by_name(data, records, task, fields):
    write_json(data / "annotations" / "R2R_back_enc.json", [make_round_trip(record) | fields for record in records])
    with pytest.raises(UserError, match=r"R2R_back_enc\.json.*R2R-Back"):
        load_split(DataDirectory(data), TASKS[task], "back")


def test_r2r_back_is_rejected_as_augmentation(houses, records, write_records):
    with pytest.raises(UserError, match="R2R-Back"):
        read_episodes(write_records(make_round_trip(records[0]) | {"midstop": "viewpoint"}), houses, False)


def test_round_trips_load_for_r4r_and_a_few_load_for_r2r(houses, records, write_records, caplog):
    assert len(load_episodes(write_records(make_round_trip(records[0])), houses, TASKS["r4r"])) == 3
    assert not caplog.text
    assert len(load_episodes(write_records(make_round_trip(records[0]), *records[1:3]), houses, R2R)) == 9
    assert "3 of 9 episodes" in caplog.text


@pytest.mark.parametrize("heading", [180, -90, 10, "270", 22.5, 359.9, True, None, "90°", [0], math.nan])
def test_a_heading_that_is_not_in_radians_is_rejected(load_custom, heading):
    with pytest.raises(UserError, match=r"record 1 .*heading must be .*in radians"):
        load_custom({"heading": heading})


@pytest.mark.parametrize("heading", [0, 6, -3.14, 6.3, 2.5 * math.pi, "1.5"])
def test_a_heading_in_radians_is_unchanged(load_custom, heading):
    assert load_custom({"heading": heading}).heading == float(heading)


@pytest.mark.parametrize(
    ("key", "expected_key"),
    [
        *((key, "heading") for key in ("Heading", "heading ", "haeding", "headng", "heading_deg", "startYaw")),
        ("Path", "path"),
        ("paht", "path"),
        ("ID", "id"),
        ("instrId", "instr_id"),
        ("instructon_id", "instruction_id"),
        ("Instruction", "instruction"),
    ],
)
def test_a_misspelled_key_is_rejected(load_custom, key, expected_key):
    with pytest.raises(UserError, match=f"key '{key}' is not read: expected '{expected_key}'"):
        load_custom({key: 1})


def test_a_misspelled_target_is_rejected_only_where_targets_are_read(houses, records, write_records):
    path = write_records(records[0] | {"obj_id": 3})
    assert len(read_episodes(path, houses, False)) == 3
    with pytest.raises(UserError, match="expected 'objId'"):
        read_episodes(path, houses, True)


def test_other_keys_of_a_custom_file_are_reported(load_custom, caplog):
    assert load_custom({"note": "easy", "goal": "sofa"}).heading == 0
    assert "not read: goal, note" in caplog.text


def test_a_start_that_contradicts_the_path_is_rejected(load_custom, records):
    with pytest.raises(UserError, match="its path begins at"):
        load_custom({"path": records[0]["path"][1:]})


def test_rxr_ids_are_kept(data, records, write_records, caplog):
    route = {key: records[0][key] for key in ("scan", "path", "heading", "path_id")}
    path = write_records(
        route | {"instruction_id": 500, "language": "en-IN", "instruction": "Stop.", "timed_instruction": []},
        route | {"instruction_id": 0, "language": "hi-IN", "instruction": "रुकें", "annotator_id": 1},
    )
    custom_episodes = load_episodes(path, DataDirectory(data), R2R)
    assert [episode.id for episode in custom_episodes] == ["500", "0"]
    assert "1 record(s) have language hi-IN" in caplog.text
    path.rename(data / "annotations" / "R2R_guide.jsonl")
    assert load_split(DataDirectory(data), R2R, "guide") == custom_episodes


@pytest.mark.parametrize("fields", [{}, {"pos_vps": []}])
def test_reverie_speaker_data_gets_its_target_from_the_id(houses, records, write_records, fields):
    record = {"scan": records[0]["scan"], "path": records[0]["path"], "instr_encoding": [101, 102]} | fields
    path = write_records(
        record | {"instr_id": "12_7_0"},
        record | {"instr_id": "12_0_1", "heading": 1.5},
        record | {"instr_id": "12_7_2", "objId": 4},
    )
    episodes = read_episodes(path, houses, True)
    assert [(episode.target, episode.heading) for episode in episodes] == [(7, 0), (0, 1.5), (4, 0)]
    with pytest.raises(UserError, match="has no 'heading'"):
        read_episodes(path, houses, False)


def test_the_index_in_an_r2r_id_is_not_a_target(houses, records, write_records, caplog):
    path = write_records(records[0] | {"instr_id": "12_1", "instruction": "Stop."})
    assert read_episodes(path, houses, True)[0].target is None
    assert "1 instruction(s) have no objId" in caplog.text


def test_augmentation_paths_are_completed_from_their_ends(houses, records, write_records):
    path = write_records(*map(keep_path_ends, records))
    assert read_episodes(path, houses, False) == load_split(houses, R2R, "val_seen")


def test_scored_paths_are_never_completed(data, records):
    path = data / "annotations" / "R2R_val_seen.json"
    write_json(path, list(map(keep_path_ends, records)))
    with pytest.raises(UserError, match="has no edge"):
        load_split(DataDirectory(data), R2R, "val_seen")
    with pytest.raises(UserError, match="has no edge"):
        load_episodes(path, DataDirectory(data), R2R)


def test_disconnected_path_ends_are_rejected(data, records, write_records):
    graph_path = DataDirectory(data).get_graph_path(records[0]["scan"])
    update_json(graph_path, lambda nodes: [node | {"unobstructed": [False] * len(nodes)} for node in nodes])
    with pytest.raises(UserError, match="has no path from"):
        read_episodes(write_records(keep_path_ends(records[0])), DataDirectory(data), False)


def test_real_two_ended_paths_are_completed(samples):
    data = DataDirectory(samples / "vln")
    episodes = read_episodes(samples / "vln" / "extra" / "aug_paths.json", data, False)
    assert len(episodes) == 176_776
    for episode in episodes[::100]:
        graph = data.graph(episode.scan)
        length_m = graph.distances_m[episode.path[:-1], episode.path[1:]].sum()
        assert graph.adjacent[episode.path[:-1], episode.path[1:]].all()
        assert length_m == pytest.approx(graph.distances_m[episode.path[0], episode.path[-1]])


def test_reverie_fields_survive_flattening(houses, write_records):
    record = read_json(houses.data / "annotations" / "REVERIE_val_seen.json")[0]
    text = record.pop("instructions")[0]
    flat_record = record | {"instr_id": "flat", "instruction": text, "instructions_l": ["Stop."], "ix": 3}
    expected = replace(load_split(houses, REVERIE, "val_seen")[0], id="flat")
    assert load_episodes(write_records(flat_record), houses, REVERIE) == [expected]
