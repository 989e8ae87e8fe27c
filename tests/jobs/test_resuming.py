"""A run resumes exactly, needs no flags to do so, and rejects other settings."""

import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from gsvln.navigator.runs.checkpoints import read_checkpoint, read_state, write_checkpoint
from gsvln.navigator.runs.stored_settings import read_stored_settings
from gsvln.shared.files import read_json, write_json
from tests.helpers.fakes import TINY_TRAIN_FLAGS, update_json
from tests.helpers.run_commands import run_failing, run_successfully

TEXT_MODEL = Path(__file__).parents[1] / "released/run-format-1/text"


def read_step(run):
    return read_state(run / "last.safetensors")["step"]


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU's reductions are not deterministic")
def test_a_killed_run_resumes_without_flags_to_the_same_weights(command, trained, gsvln, tmp_path):
    arguments = [sys.executable, "-m", "gsvln", *command(tmp_path)]
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as job:
        next(line for line in job.stderr if "step 12:" in line)
        time.sleep(0.05)
        job.kill()
    assert 0 < read_step(tmp_path) < 24
    run_successfully(gsvln, "train", "--run", tmp_path)
    for name in ("last.safetensors", "best.safetensors"):
        torch.testing.assert_close(read_checkpoint(tmp_path / name), read_checkpoint(trained / name), rtol=0, atol=0)


def test_resuming_with_a_larger_budget_keeps_the_best_checkpoint(command, run, gsvln):
    best_path = run / "best.safetensors"
    write_checkpoint(best_path, read_checkpoint(best_path), read_state(best_path) | {"score": 101})
    expected_bytes = best_path.read_bytes()
    run_successfully(gsvln, *command(run, "--budget.steps=60"))
    assert read_step(run) == 60
    assert read_state(run / "last.safetensors")["pretraining"] is False
    assert best_path.read_bytes() == expected_bytes


@pytest.mark.parametrize(
    ("flag", "expected_message"),
    [
        ("--train.seed=1", "train.seed: expected 0, got 1"),
        ("--model.levels=view", "model.levels: expected"),
        ("--task=r4r", "task: expected r2r, got r4r"),
        ("--budget.steps=23", "budget.steps was 24 and may only grow"),
        ("--preset=paper", "--preset is paper, but"),
        (f"--model.text-model={TEXT_MODEL}", "model.text_model: expected"),
    ],
)
def test_a_changed_setting_is_rejected_by_name(run, gsvln, flag, expected_message):
    expected_metadata = (run / "run.json").read_text()
    assert expected_message in run_failing(gsvln, "train", "--run", run, flag)
    assert (run / "run.json").read_text() == expected_metadata


def test_a_run_without_a_checkpoint_has_no_stored_settings(run, tmp_path):
    assert read_stored_settings(run)["preset"] == "small"
    for path in run.glob("*.safetensors"):
        path.unlink()
    assert read_stored_settings(run) == {}
    assert read_stored_settings(tmp_path / "missing") == {}


@pytest.fixture
def project(data, noise_maps, gsvln, tmp_path):
    """Return a moved project whose run `child` has --augment and --start-from, and whose text model is deleted."""
    directory = tmp_path / "original"
    shutil.copytree(data, directory / "data")
    shutil.copytree(noise_maps, directory / "maps")
    text_model = shutil.copytree(TEXT_MODEL, tmp_path / "text-model")
    train_record = read_json(data / "annotations/R2R_train.json")[0]
    write_json(directory / "augment.json", [train_record | {"instructions": ["Walk on."]}])
    train = ["train", "--data", directory / "data", "--maps", directory / "maps", *TINY_TRAIN_FLAGS]
    train += ["--augment", directory / "augment.json", "--budget.steps=1"]
    run_successfully(gsvln, *train, "--run", directory / "parent", "--model.text-model", text_model)
    shutil.rmtree(text_model)
    run_successfully(gsvln, *train, "--run", directory / "child", "--start-from", directory / "parent")
    return directory.rename(tmp_path / "moved")


def test_a_moved_project_resumes_without_flags_with_or_without_the_parent_run(project, gsvln):
    run = project / "child"
    expected_inputs = read_json(run / "run.json")["inputs"]
    assert read_stored_settings(run)["start_from"] == str(project / "parent")
    run_successfully(gsvln, "train", "--run", run, "--budget.steps=2")
    shutil.rmtree(project / "parent")
    run_successfully(gsvln, "train", "--run", run, "--budget.steps=3")
    assert read_step(run) == 3
    assert read_json(run / "run.json")["inputs"] == expected_inputs


def test_a_run_without_recorded_arguments_names_the_missing_flag(project, gsvln):
    run = project / "child"
    update_json(run / "run.json", lambda content: {key: content[key] for key in content.keys() - {"arguments"}})
    assert "Name the files with --augment" in run_failing(gsvln, "train", "--run", run)
    run_successfully(gsvln, "train", "--run", run, "--augment", project / "augment.json", "--budget.steps=2")
    (run / "last.safetensors").unlink()
    assert "with --model.text-model" in run_failing(gsvln, "train", "--run", run)
    train = ["train", "--run", run, "--model.text-model", TEXT_MODEL]
    assert "Name that run with --start-from" in run_failing(gsvln, *train)
    run_successfully(gsvln, *train, "--start-from", project / "parent")
