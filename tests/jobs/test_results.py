"""A result is identified by its inputs, and no command damages a run directory."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from gsvln.navigator.runs import recording
from gsvln.navigator.runs.checkpoints import read_state
from gsvln.shared.files import hash_file, read_json, write_json
from gsvln.shared.store import TierData, write_shard
from gsvln.shared.version import get_code_version
from tests.helpers.fakes import FEATURE_DIM, TINY_TRAIN_FLAGS, update_json
from tests.helpers.run_commands import evaluate_run, run_failing, run_successfully
from tests.helpers.synthetic import make_random_tokens

VAL_UNSEEN = "annotations/R2R_val_unseen.json"


def replace_instructions(records):
    return [record | {"instructions": ["Stop."] * 3} for record in records]


def change_heights(nodes):
    return [node | {"pose": [*node["pose"][:11], 2 * row, *node["pose"][12:]]} for row, node in enumerate(nodes)]


def compare_runs(gsvln, *arguments):
    return json.loads(run_successfully(gsvln, "compare", *arguments, "--json"))["metrics"]


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.glob("*.*")}


@pytest.mark.parametrize(
    ("input_name", "file_name", "transform"),
    [
        ("episodes", VAL_UNSEEN, replace_instructions),
        ("graphs", "connectivity/house1_connectivity.json", change_heights),
    ],
)
def test_changed_data_gets_a_separate_result_and_replaces_nothing(run, data, gsvln, input_name, file_name, transform):
    original = evaluate_run(gsvln, run)
    original_files = read_files(run)
    update_json(data / file_name, transform)
    lengths = compare_runs(gsvln, run, run, "--data", data)["tl"]
    report_path = Path(run_successfully(gsvln, "report", run, "--data", data, "--episodes=1").strip())
    changed = evaluate_run(gsvln, run, "--data", data)
    assert lengths["a"] == lengths["b"]
    assert lengths["a"] == pytest.approx(changed["tl"])
    assert changed["tl"] != pytest.approx(original["tl"])
    assert changed["inputs"][input_name] in report_path.read_text()
    assert not (run / "report.html").exists()
    assert [name for name, digest in original["inputs"].items() if digest != changed["inputs"][name]] == [input_name]
    assert original_files.items() <= read_files(run).items()


def test_identical_checkpoints_compare_equal_after_an_evaluation_on_changed_data(run, data, gsvln, tmp_path):
    copied_run = shutil.copytree(run, tmp_path / "copy")
    update_json(data / VAL_UNSEEN, replace_instructions)
    evaluate_run(gsvln, copied_run, "--data", data)
    assert {row["difference"] for row in compare_runs(gsvln, run, copied_run).values()} == {0}


def test_changed_data_does_not_take_the_name_of_a_split_that_was_never_evaluated(run, data, gsvln):
    update_json(data / "annotations/R2R_val_seen.json", replace_instructions)
    assert evaluate_run(gsvln, run, "--data", data, "--split=val_seen")["predictions"] != str(run / "val_seen.json")
    assert evaluate_run(gsvln, run, "--split=val_seen")["predictions"] == str(run / "val_seen.json")


def test_the_last_checkpoint_is_evaluated_into_separate_files(run, seeds, gsvln):
    best = evaluate_run(gsvln, run)
    original_files = read_files(run)
    shutil.copyfile(seeds / "1/last.safetensors", run / "last.safetensors")
    del original_files["last.safetensors"]
    last = evaluate_run(gsvln, run, "--checkpoint=last")
    assert last["checkpoint_sha256"] == hash_file(run / "last.safetensors")
    assert last["selection"]["step"] == 2
    assert last["selection"]["selected_on"] is None
    assert last["predictions_sha256"] != best["predictions_sha256"]
    assert read_json(run / "val_unseen.last.metrics.json") == last
    assert original_files.items() <= read_files(run).items()
    (run / "best.safetensors").unlink()
    assert evaluate_run(gsvln, run, "--checkpoint=last") == last


def test_maps_with_equal_settings_and_different_values_get_separate_results(run, houses, gsvln, tmp_path):
    original = evaluate_run(gsvln, run)
    graph = houses.graph("house1")
    tokens = [make_random_tokens(np.random.default_rng(9), 3, FEATURE_DIM) for _ in graph.viewpoints]
    tier = TierData({"source": "noise"}, tokens)
    write_shard(tmp_path / "maps" / "house1.h5", "house1", graph.viewpoints, graph.positions_m, tier)
    changed = evaluate_run(gsvln, run, "--maps", tmp_path / "maps")
    assert changed["inputs"]["maps"] != original["inputs"]["maps"]
    assert changed["predictions"] != original["predictions"]
    lengths = compare_runs(gsvln, run, run, "--maps-b", tmp_path / "maps")["tl"]
    assert lengths["a"] == pytest.approx(original["tl"])
    assert lengths["b"] == pytest.approx(changed["tl"])


def test_a_result_is_reused_only_while_its_predictions_are_unmodified(run, gsvln):
    result = evaluate_run(gsvln, run)
    path = run / "val_unseen.json"
    modification_time = path.stat().st_mtime_ns
    run_successfully(gsvln, "compare", run, run)
    assert path.stat().st_mtime_ns == modification_time
    update_json(path, lambda entries: [entry | {"trajectory": entry["trajectory"][:1]} for entry in entries])
    assert compare_runs(gsvln, run, run)["tl"]["a"] == pytest.approx(result["tl"])


def test_every_split_has_a_separate_report(run, gsvln):
    for split, file_name in (("val_unseen", "report.html"), ("val_seen", "report.val_seen.html")):
        assert run_successfully(gsvln, "report", run, "--split", split, "--episodes=1").strip() == str(run / file_name)


def test_a_copied_project_reads_the_copied_data_and_logs_it(data, noise_maps, gsvln, tmp_path):
    project = tmp_path / "project"
    shutil.copytree(data, project / "data")
    shutil.copytree(noise_maps, project / "maps")
    paths = ["--data", project / "data", "--maps", project / "maps", "--run", project / "runs/r2r"]
    run_successfully(gsvln, "train", *paths, *TINY_TRAIN_FLAGS, "--budget.steps=1")
    copy = shutil.copytree(project, tmp_path / "copy")
    assert f"data in {copy}/data and the maps in {copy}/maps" in gsvln("eval", "--run", copy / "runs/r2r")[2]
    (project / "maps").rename(project / "moved")
    messages = run_failing(gsvln, "eval", "--run", project / "runs/r2r")
    assert "Name the run's maps" in messages
    assert "make maps" not in messages


def test_the_hint_for_missing_annotations_works(run, data, gsvln, tmp_path):
    (data / "annotations").rename(tmp_path / "texts")
    for arguments in (["eval", "--run", run], ["report", run, "--episodes=1"], ["compare", run, run]):
        assert "--annotations-dir" in run_failing(gsvln, *arguments, "--data", data)
        run_successfully(gsvln, *arguments, "--data", data, "--annotations-dir", tmp_path / "texts")


def test_resuming_with_changed_graphs_is_rejected(command, run, data, gsvln):
    update_json(data / "connectivity/house0_connectivity.json", change_heights)
    assert "graphs.house0: expected" in run_failing(gsvln, *command(run, "--data", data))


def test_a_run_records_its_code_and_warns_when_it_has_changed(command, run, gsvln, monkeypatch):
    [code] = read_json(run / "run.json")["code"]
    head = subprocess.run(["git", "rev-parse", "HEAD"], capture_output=True, text=True, cwd=Path(__file__).parent)
    assert code["version"]
    assert code["commit"] == (head.stdout.strip() or None)
    assert "has changed" not in gsvln(*command(run))[2]
    monkeypatch.setattr(recording, "get_code_version", lambda: get_code_version() | {"source": "edited"})
    for _ in range(2):
        assert "The code has changed" in gsvln(*command(run))[2]
    run_successfully(gsvln, *command(run, "--budget.steps=25", "--train.cpu-pass=3"))
    assert [entry["source"] for entry in read_json(run / "run.json")["code"]] == [code["source"], "edited"]


@pytest.mark.parametrize(("split", "message"), [("val_unseen", "pre-exploration"), ("val_seen", "is val_seen's")])
def test_validation_episodes_are_rejected_in_training(command, data, gsvln, tmp_path, split, message):
    leaked_records = [read_json(data / f"annotations/R2R_{split}.json")[2] | {"path_id": 777}]
    write_json(tmp_path / "augment.json", leaked_records)
    assert message in run_failing(gsvln, *command(tmp_path / "run", "--augment", tmp_path / "augment.json"))
    update_json(data / "annotations/R2R_train.json", lambda records: records + leaked_records)
    assert message in run_failing(gsvln, *command(tmp_path / "run", "--data", data))
    assert not (tmp_path / "run").exists()


def test_a_training_scan_is_not_scored_as_unseen(command, run, data, gsvln, tmp_path):
    train_records = read_json(data / "annotations/R2R_train.json")
    write_json(data / "annotations/R2R_train.json", read_json(data / VAL_UNSEEN))
    write_json(data / VAL_UNSEEN, train_records)
    for path in data.glob("annotations/REVERIE*"):
        path.unlink()
    assert "was trained in" in run_failing(gsvln, "eval", "--run", run, "--data", data)
    assert "pre-exploration" in run_failing(gsvln, *command(tmp_path / "next", "--data", data, "--start-from", run))


@pytest.mark.parametrize("token_ids", [[101, 40_000, 102], [5, 77, 2]])
def test_token_ids_of_another_vocabulary_are_rejected(run, data, gsvln, token_ids):
    update_json(data / VAL_UNSEEN, lambda records: [records[0] | {"instr_id": "7_0", "instr_encoding": token_ids}])
    messages = run_failing(gsvln, "eval", "--run", run, "--data", data)
    assert "7_0 of val_unseen has token ids that are not BERT's" in messages


@pytest.mark.parametrize("content", [{"version": 1, "lr": 0.1}, [], None])
def test_another_tools_directory_is_not_modified(command, gsvln, tmp_path, content):
    write_json(tmp_path / "run.json", content)
    original_files = read_files(tmp_path)
    for arguments in (command(tmp_path), ["eval", "--run", tmp_path], ["report", tmp_path]):
        assert "was not written by gsvln" in run_failing(gsvln, *arguments)
    assert read_files(tmp_path) == original_files
    (tmp_path / "run.json").rename(tmp_path / "best.safetensors")
    assert "is not gsvln's" in run_failing(gsvln, *command(tmp_path))


def test_an_unknown_level_in_the_metadata_is_named(run, gsvln):
    path = run / "run.json"
    path.write_text(path.read_text().replace('"surroundings"', '"room"'))
    assert "got 'room'" in run_failing(gsvln, "eval", "--run", run)


def test_the_hints_for_missing_run_files_work(run, gsvln):
    shutil.rmtree(run / "curves")
    run_successfully(gsvln, "report", run, "--episodes=1")
    for remove, name in ((shutil.rmtree, "text"), (os.unlink, "best.safetensors")):
        remove(run / name)
        messages = run_failing(gsvln, "eval", "--run", run)
        assert name in messages
        assert "`gsvln train` command" in messages
        run_successfully(gsvln, "train", "--run", run)
        evaluate_run(gsvln, run)
    assert read_state(run / "best.safetensors")["step"] == 24


@pytest.fixture
def read_only_run(run):
    for path in run.glob("val_unseen*"):
        path.unlink()
    if os.geteuid():
        run.chmod(0o555)
        yield run
        run.chmod(0o755)
        return
    if subprocess.run(["mount", "--bind", "-o", "ro", run, run], check=False).returncode:
        pytest.skip("root may write anywhere, and cannot mount here")
    yield run
    subprocess.run(["umount", "--lazy", run], check=True)


def test_a_read_only_run_is_detected_early_and_can_be_evaluated_elsewhere(read_only_run, command, gsvln, tmp_path):
    run = read_only_run
    for arguments in (command(run), ["eval", "--run", run], ["report", run]):
        messages = run_failing(gsvln, *arguments)
        assert messages.count("\n") == 1
        assert "is not a writable directory" in messages
    assert evaluate_run(gsvln, run, "--out", tmp_path / "out")["predictions"] == str(tmp_path / "out/val_unseen.json")
    run_successfully(gsvln, "compare", run, run)
    run_successfully(gsvln, "report", run, "--out", tmp_path / "report.html", "--episodes=1")
