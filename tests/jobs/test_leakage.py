"""Results state what the checkpoint was selected and trained on, and val_seen stays out of every task's training."""

import json
import shutil
from array import array
from dataclasses import replace
from pathlib import Path

import pytest

from gsvln.navigator.data.annotations import read_episodes
from gsvln.navigator.environment.tasks import TASKS, load_split
from gsvln.navigator.model.text import InstructionTokenizer
from gsvln.navigator.runs.overlap import EpisodeHasher
from gsvln.navigator.runs.val_seen import ValSeenFilter
from gsvln.shared.data import DataDirectory
from gsvln.shared.errors import UserError
from gsvln.shared.files import read_json, write_json
from tests.helpers.fakes import update_json


def read_records(data, name):
    return read_json(data.annotations("R2R") / f"{name}.json")


def evaluate_records(gsvln, run, records, tmp_path):
    write_json(tmp_path / "episodes.json", [record | {"path_id": index} for index, record in enumerate(records)])
    status, output, messages = gsvln("eval", "--run", run, "--episodes", tmp_path / "episodes.json", "--json")
    assert status == 0, messages
    return json.loads(output), messages


def build_filter(data, run):
    hasher = EpisodeHasher(data, InstructionTokenizer(run / "text"))
    return ValSeenFilter(data, data.scan_ids, hasher.normalize_instruction)


def test_eval_and_the_report_name_the_selection_split(run, gsvln):
    assert "selected on val_unseen by SPL" in gsvln("eval", "--run", run)[1]
    assert read_json(run / "val_unseen.metrics.json")["selection"]["is_selection_split"]
    assert "scores are optimistic" in Path(gsvln("report", run, "--episodes=1")[1].strip()).read_text()
    for flag in ("--checkpoint=last", "--split=val_seen"):
        assert not json.loads(gsvln("eval", "--run", run, flag, "--json")[1])["selection"]["is_selection_split"]


@pytest.mark.parametrize("has_index", [True, False])
def test_training_episodes_are_counted_with_other_ids_headings_and_case(run, houses, gsvln, tmp_path, has_index):
    if not has_index:
        (run / "trained_on.safetensors").unlink()
    first, second = read_records(houses, "R2R_train")[:2]
    records = [
        first | {"heading": 1.0, "instructions": [text.upper() for text in first["instructions"]]},
        second | {"instructions": ["Walk on."]},
        read_records(houses, "R2R_val_unseen")[0],
    ]
    result, messages = evaluate_records(gsvln, run, records, tmp_path)
    overlap = result["training_overlap"]
    assert [overlap[key] for key in ("episodes", "routes", "in_training_scans", "unchecked")] == [3, 4, 4, []]
    assert "3 of the 7 episodes are in the run's train split" in messages
    assert result["selection"]["episodes_in_validation_scans"] == 3


def test_augmentation_files_and_the_initial_run_count_as_training_data(command, houses, gsvln, tmp_path):
    train_record = read_records(houses, "R2R_train")[0]
    synthetic = [train_record | {"instructions": ["Walk on."]}]
    write_json(tmp_path / "augment.json", synthetic)
    parent = tmp_path / "parent"
    child = tmp_path / "child"
    assert gsvln(*command(parent, "--augment", tmp_path / "augment.json", "--budget.steps=1"))[0] == 0
    assert gsvln(*command(child, "--task=r4r", "--start-from", parent, "--budget.steps=1"))[0] == 0
    (tmp_path / "augment.json").unlink()
    assert (
        "1 of the 1 episodes are in the run's augmentation" in evaluate_records(gsvln, parent, synthetic, tmp_path)[1]
    )
    sources = evaluate_records(gsvln, child, [*synthetic, train_record], tmp_path)[0]["training_overlap"]["sources"]
    assert {name: counts["episodes"] for name, counts in sources.items()} == {"train": 3, "augment": 0, "start_from": 4}
    (parent / "trained_on.safetensors").unlink()
    assert "augmentation files was not fully checked" in evaluate_records(gsvln, parent, synthetic, tmp_path)[1]


@pytest.mark.parametrize(("task", "dataset"), [("r4r", "R2R"), ("r2r", "REVERIE"), ("r4r", "REVERIE")])
def test_another_tasks_val_seen_is_refused(command, houses, gsvln, tmp_path, task, dataset):
    path = houses.annotations(dataset) / f"{dataset}_val_seen.json"
    status, _, messages = gsvln(*command(tmp_path / "run", "--task", task, "--augment", path))
    assert status == 1
    assert f"({dataset}), so val_seen's scores would not count" in messages


def test_val_seen_is_detected_in_concatenations_token_ids_and_other_headings(houses, trained):
    val_seen = build_filter(houses, trained)
    for task in TASKS.values():
        val_seen.validate_disjoint(load_split(houses, task, "train"), "train")
    episode = val_seen.list_exclusive_episodes()[0]
    prefix = next(other for other in load_split(houses, TASKS["r2r"], "train") if other.path[-1] == episode.path[0])
    variants = [
        replace(episode, heading=episode.heading + 1),
        replace(episode, path=episode.path[:2] + episode.path),
        replace(episode, instruction=array("H", InstructionTokenizer(trained / "text").encode_episode(episode))),
        replace(episode, instruction=episode.instruction.lower().replace(".", " .")),
        replace(prefix, instruction=prefix.instruction + episode.instruction, path=prefix.path + episode.path[1:]),
        *load_split(houses, TASKS["r4r"], "val_seen")[:1],
    ]
    for variant in variants:
        with pytest.raises(UserError, match="val_seen's scores would not count"):
            val_seen.validate_disjoint([variant], "augment.json")


def test_a_run_that_was_trained_on_val_seen_cannot_be_started_from(command, trained, data, gsvln, tmp_path):
    records = read_json(data / "annotations/R2R_train.json")
    write_json(data / "annotations/R2R_train.json", records[:-5])
    update_json(data / "annotations/R2R_val_seen.json", lambda val_seen: val_seen + records[-5:])
    status, _, messages = gsvln(*command(tmp_path / "run", "--data", data, "--start-from", trained))
    assert status == 1
    assert "episode(s) of val_seen" in messages


def test_real_training_files_are_accepted_and_real_val_seen_files_are_refused(samples, trained):
    data = DataDirectory(samples / "vln")
    val_seen = build_filter(data, trained)
    for task in TASKS.values():
        val_seen.validate_disjoint(load_split(data, task, "train"), "train")
        with pytest.raises(UserError, match="val_seen's scores would not count"):
            val_seen.validate_disjoint(load_split(data, task, "val_seen"), "augment.json")
    val_seen.validate_disjoint(read_episodes(data.data / "extra/aug_paths.json", data, False), "aug_paths.json")


def test_a_scan_without_a_shard_is_named_with_its_file(command, run, data, noise_maps, gsvln, tmp_path):
    shutil.copyfile(data / "connectivity/house0_connectivity.json", data / "connectivity/annex_connectivity.json")
    records = [read_json(data / "annotations/R2R_train.json")[0] | {"scan": "annex", "path_id": 9999}]
    path = tmp_path / "annex.json"
    write_json(path, records)
    train = command(tmp_path / "new", "--data", data, "--augment", path)
    for arguments in (train, [*train, "--start-from", run], ["eval", "--run", run, "--data", data, "--episodes", path]):
        assert f"{path} has episodes in annex, and {noise_maps} has no shard" in gsvln(*arguments)[2]
    update_json(data / "annotations/R2R_train.json", lambda train_records: records + train_records)
    speak = ["speak", "--data", data, "--maps", noise_maps, "--out", tmp_path / "spoken.jsonl"]
    assert "the train split has episodes in annex" in gsvln(*speak)[2]
    path.unlink()
    assert f"--augment expects a file, and {path} does not exist" in gsvln(*train)[2]
    assert "is a directory" in gsvln("eval", "--run", run, "--episodes", tmp_path)[2]
