"""No command replaces another command's result."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Barrier

from gsvln.navigator.evaluation.result_cache import ResultStore
from gsvln.navigator.speaker.trainer import SpeakerTrainer
from gsvln.shared.files import hash_file, read_json, write_json
from tests.helpers.run_commands import evaluate_run


def assert_stored(result):
    path = Path(result["predictions"])
    assert hash_file(path) == result["predictions_sha256"]
    assert read_json(path.with_suffix(".metrics.json")) == result


def test_two_runs_with_one_output_directory_keep_both_results(seeds, gsvln, tmp_path):
    results = [evaluate_run(gsvln, seeds / seed, "--out", tmp_path) for seed in "0110"]
    for result in results:
        assert_stored(result)
    assert results[0]["predictions"] == str(tmp_path / "val_unseen.json")
    assert len(list(tmp_path.rglob("*.json"))) == 4


def test_concurrent_evaluations_keep_every_result(tmp_path):
    barrier = Barrier(4)

    def save_result(index):
        made_by = {"checkpoint_sha256": str(index), "inputs": {}}
        store = ResultStore(tmp_path, tmp_path / str(index), made_by)
        barrier.wait()
        return store.save_result("val_unseen", lambda path: write_json(path, [index]) or made_by)

    with ThreadPoolExecutor(4) as executor:
        for result in list(executor.map(save_result, range(4))):
            assert_stored(result)


def test_other_tools_files_and_other_runs_names_are_not_taken(seeds, run, gsvln, tmp_path):
    write_json(tmp_path / "val_unseen.json", "another tool's predictions")
    assert_stored(evaluate_run(gsvln, seeds / "0", "--out", tmp_path))
    assert read_json(tmp_path / "val_unseen.json") == "another tool's predictions"
    foreign_result = evaluate_run(gsvln, seeds / "0", "--out", run)
    assert evaluate_run(gsvln, run)["predictions"] == str(run / "val_unseen.json")
    assert_stored(foreign_result)


def test_the_result_of_a_replaced_checkpoint_is_archived(run, seeds, gsvln):
    previous_result = evaluate_run(gsvln, run)
    shutil.copyfile(seeds / "1/best.safetensors", run / "best.safetensors")
    assert evaluate_run(gsvln, run)["predictions"] == previous_result["predictions"]
    [archive] = [
        path.parent for path in run.glob("replaced/*/val_unseen.metrics.json") if read_json(path) == previous_result
    ]
    assert hash_file(archive / "val_unseen.json") == previous_result["predictions_sha256"]


def test_a_report_replaces_only_an_earlier_version_of_itself(seeds, noise_maps, gsvln, tmp_path):
    path = tmp_path / "report.html"
    for _ in range(2):
        assert gsvln("report", seeds / "0", "--episodes=1", "--out", path)[:2] == (0, f"{path}\n")
    content = path.read_bytes()
    for arguments in ([seeds / "1"], [seeds / "0", "--split=val_seen"], [noise_maps]):
        assert "is not a report of the same" in gsvln("report", *arguments, "--out", path)[2]
    assert path.read_bytes() == content


def test_concurrent_speak_commands_lose_no_output(houses, noise_maps, gsvln, tmp_path, monkeypatch):
    path = tmp_path / "spoken.jsonl"
    speak = ["speak", "--data", houses.data, "--maps", noise_maps, "--count=5", "--out", path]

    def compete_for_output(*_):
        assert "another `gsvln speak` is writing" in gsvln(*speak)[2]
        path.write_text("another process's output")

    monkeypatch.setattr(SpeakerTrainer, "train", compete_for_output)
    status, _, messages = gsvln(*speak)
    [alternative] = set(tmp_path.iterdir()) - {path}
    assert status == 1
    assert str(alternative) in messages
    assert len(alternative.read_text().splitlines()) == 5
    assert path.read_text() == "another process's output"
