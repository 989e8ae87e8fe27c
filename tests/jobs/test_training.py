"""`gsvln train` end to end: its inputs, its checkpoints, every task, and several workers."""

import ipaddress
import json
import shutil
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest
import torch

from gsvln.navigator.environment.tasks import TASKS, load_split
from gsvln.navigator.evaluation import baselines
from gsvln.navigator.evaluation.metrics import Scorer
from gsvln.navigator.runs.checkpoints import read_checkpoint, read_state, write_checkpoint
from gsvln.shared.files import read_json, write_json
from tests.helpers.fakes import update_json, write_random_shards
from tests.helpers.run_commands import evaluate_run, run_failing, run_successfully

requires_two_cores = pytest.mark.skipif(len(psutil.Process().cpu_affinity()) < 2, reason="two workers need two cores")


def test_a_run_starts_from_the_best_weights_of_another(command, trained, gsvln, tmp_path):
    frozen_flags = ["--train.rate=0", "--train.text-rate=0", "--budget.steps=1"]
    run_successfully(gsvln, *command(tmp_path, "--task=r4r", "--start-from", trained, *frozen_flags))
    expected_weights = read_checkpoint(trained / "best.safetensors", "policy.")
    torch.testing.assert_close(read_checkpoint(tmp_path / "best.safetensors", "policy."), expected_weights)


def test_a_budget_in_minutes_ends_the_run(command, gsvln, tmp_path):
    run_successfully(gsvln, *command(tmp_path, "--budget.steps=1000000", "--budget.minutes=0.0000001"))
    assert read_state(tmp_path / "best.safetensors")["step"] == 1


def test_incompatible_maps_are_rejected_and_moved_maps_are_accepted(command, run, gsvln, houses, noise_maps, tmp_path):
    incompatible_maps = write_random_shards(houses, tmp_path / "maps", settings={"source": "noise", "proxy": "else"})
    for arguments in (command(run), ["eval", "--run", run]):
        assert "proxy: expected None, got else" in run_failing(gsvln, *arguments, "--maps", incompatible_maps)
    evaluate_run(gsvln, run, "--maps", shutil.copytree(noise_maps, tmp_path / "moved"))


def test_missing_inputs_are_reported_before_anything_is_written(command, gsvln, noise_maps, tmp_path):
    shutil.copytree(noise_maps, tmp_path / "maps", ignore=shutil.ignore_patterns("house1.h5"))
    messages = run_failing(gsvln, *command(tmp_path / "run", "--maps", tmp_path / "maps"))
    assert "make maps MAPS=" in messages
    assert "SCANS=house1" in messages
    assert "has no R2R_train.json" in run_failing(gsvln, *command(tmp_path / "run", "--annotations-dir", tmp_path))
    assert not (tmp_path / "run").exists()


def test_explicit_word_matching_without_a_text_encoder_is_an_error(command, gsvln, tmp_path):
    messages = run_failing(gsvln, *command(tmp_path / "run", "--model.match-words"))
    assert "--model.match-words needs the text encoder" in messages
    assert not (tmp_path / "run").exists()


def test_explicit_levels_without_a_gaussian_map_are_an_error(command, gsvln, tmp_path, monkeypatch):
    monkeypatch.setattr("gsvln.navigator.training.resolution.has_map", lambda *_: False)
    messages = run_failing(gsvln, *command(tmp_path / "run", "--model.levels", "scene"))
    assert "--model.levels scene needs Gaussian maps" in messages
    assert not (tmp_path / "run").exists()


def test_a_corrupt_or_partial_checkpoint_is_rejected(run, gsvln):
    path = run / "best.safetensors"
    tensors = read_checkpoint(path)
    state = read_state(path)
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    assert "best.safetensors is damaged" in run_failing(gsvln, "eval", "--run", run)
    del tensors["policy.gate.bias"]
    write_checkpoint(path, tensors, state)
    assert "gate.bias" in run_failing(gsvln, "eval", "--run", run)


def test_a_checkpoint_of_a_newer_format_is_rejected(run, gsvln):
    path = run / "best.safetensors"
    path.write_bytes(path.read_bytes().replace(b'"version":"4"', b'"version":"5"'))
    assert "has format 5, and this gsvln reads 4. Upgrade gsvln" in run_failing(gsvln, "eval", "--run", run)


def test_a_test_split_is_predicted_and_not_scored(run, gsvln, data):
    records = read_json(data / "annotations/R2R_val_unseen.json")[:5]
    write_json(data / "annotations/R2R_test.json", [record | {"path": record["path"][:1]} for record in records])
    result = evaluate_run(gsvln, run, "--split=test", "--data", data)
    assert "sr" not in result
    assert result["episodes"] == 15
    assert len(read_json(run / "test.json")) == 15
    assert "not scored" in gsvln("score", run / "test.json", "--data", data, "--split=test")[2]


def test_synthetic_instructions_are_reported_with_the_metrics(command, gsvln, data, tmp_path):
    augment_path = data / "annotations/R2R_val_seen.json"
    update_json(augment_path, lambda records: [record | {"instructions": ["Walk on."] * 3} for record in records])
    run_successfully(gsvln, *command(tmp_path / "run", "--augment", augment_path, "--budget.steps=4"))
    assert "Trained with 18 synthetic instructions" in run_successfully(gsvln, "eval", "--run", tmp_path / "run")


@pytest.mark.parametrize("task", ["r4r", "reverie"])
def test_eval_and_score_agree_on_a_trained_task(command, gsvln, houses, tmp_path, task):
    run_successfully(gsvln, *command(tmp_path, "--task", task, "--budget.steps=4"))
    result = evaluate_run(gsvln, tmp_path, "--split=val_seen")
    flags = ["--data", houses.data, "--task", task, "--split=val_seen", "--json"]
    metrics = json.loads(run_successfully(gsvln, "score", result["predictions"], *flags))
    assert metrics.items() <= result.items()
    assert ("rgspl" in result) == (task == "reverie")


def test_the_agent_learns_to_follow_instructions_in_an_unseen_scan(houses, noise_maps, gsvln, tmp_path):
    flags = ["--preset=small", "--model.width=64", "--train.pretrain-batch=16", "--train.finetune-batch=8"]
    flags += ["--model.levels", "--train.validations=1", "--budget.steps=250"]
    run_successfully(gsvln, "train", "--data", houses.data, "--maps", noise_maps, "--run", tmp_path, *flags)
    random_trajectories = baselines.predict_random_walks(load_split(houses, TASKS["r2r"], "val_unseen"), houses)
    random_spl = Scorer(houses, TASKS["r2r"]).compute_metrics(random_trajectories)["spl"]
    assert evaluate_run(gsvln, tmp_path)["spl"] > random_spl + 10


def test_compare_pairs_episodes_and_follows_a_changed_checkpoint(command, run, gsvln, tmp_path):
    second_run = tmp_path / "second"
    for step_count in (2, 30):
        run_successfully(gsvln, *command(second_run, "--train.seed=1", f"--budget.steps={step_count}"))
        metrics = json.loads(run_successfully(gsvln, "compare", run, second_run, "--json"))["metrics"]
        result_a = evaluate_run(gsvln, run)
        result_b = evaluate_run(gsvln, second_run)
        expected_differences = {name: result_b[name] - result_a[name] for name in result_a["intervals"]}
        assert {name: row["difference"] for name, row in metrics.items()} == pytest.approx(expected_differences)
    assert "needs two scans" in run_successfully(gsvln, "compare", run, second_run)
    run_successfully(gsvln, *command(tmp_path / "r4r", "--task=r4r", "--budget.steps=1"))
    assert "differ in their task" in run_failing(gsvln, "compare", run, tmp_path / "r4r")


@requires_two_cores
def test_two_local_workers_listen_only_on_loopback(command, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    addresses = set()
    with psutil.Popen([sys.executable, "-m", "gsvln", *command(tmp_path, "--workers=2")]) as job:
        while job.poll() is None:
            with suppress(psutil.Error):
                process_ids = {process.pid for process in (job, *job.children(recursive=True))}
                sockets = [socket for socket in psutil.net_connections() if socket.pid in process_ids]
                addresses |= {socket.laddr.ip for socket in sockets if socket.status == "LISTEN"}
            time.sleep(0.2)
    assert job.returncode == 0
    assert read_state(tmp_path / "last.safetensors")["step"] == 24
    assert addresses
    assert all(ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback for address in addresses)


def find_training_worker(job, checkpoint_path):
    """Return a Ray Train worker among the descendants of `job`, once `checkpoint_path` holds a trained step."""
    while job.poll() is None:
        if checkpoint_path.exists() and read_state(checkpoint_path)["step"] > 0:
            for process in job.children(recursive=True):
                with suppress(psutil.Error):
                    if "RayTrainWorker" in " ".join(process.cmdline()):
                        return process
        time.sleep(0.02)
    return pytest.fail("the job ended before a worker could be killed")


@pytest.mark.slow
@requires_two_cores
def test_training_resumes_from_its_checkpoint_after_a_worker_is_killed(command, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    checkpoint_path = tmp_path / "run/last.safetensors"
    log_path = tmp_path / "messages.txt"
    arguments = [sys.executable, "-m", "gsvln", *command(tmp_path / "run", "--workers=2", "--budget.steps=40")]
    with log_path.open("w") as log_file, psutil.Popen(arguments, stdout=log_file, stderr=subprocess.STDOUT) as job:
        find_training_worker(job, checkpoint_path).kill()
    messages = log_path.read_text()
    assert job.returncode == 0, messages
    assert messages.count("A worker was lost") == 1
    assert any(f"Resuming {tmp_path / 'run'} at step {step}." in messages for step in (10, 20, 30))
    assert read_state(checkpoint_path)["step"] == 40
