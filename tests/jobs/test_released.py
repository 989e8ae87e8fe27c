"""Files of formats 1 and 2, on the generated houses. An expected.json holds the results of the writing version.

Commit d3f9ac2 built maps-format-1, and trained run-format-1 on noise maps with a tiny text model of random weights.
Commit d502f9d resumed that run for a step, as run-format-2.
"""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from gsvln.jobs.cli import ALL_COMMANDS, parse_command
from gsvln.navigator.config import PRESETS
from gsvln.navigator.evaluation.evaluator import Evaluator
from gsvln.navigator.runs.checkpoints import read_checkpoint, read_state, read_training_checkpoint
from gsvln.navigator.runs.directory import RunDirectory
from gsvln.navigator.runs.migrations import migrate_tensor_name
from gsvln.preprocess.stages import STAGES
from gsvln.shared.data import PathOverrides
from gsvln.shared.files import read_json, write_json
from gsvln.shared.store import Shard
from gsvln.shared.weights import CHECKSUMS, MINILM
from tests.helpers.released_shards import assert_released_arrays
from tests.helpers.run_commands import run_successfully

RELEASED = Path(__file__).parents[1] / "released"
TEXT_MODEL = RELEASED / "run-format-1" / "text"
TRAIN_FLAGS = [
    "--preset=small",
    "--task=reverie",
    f"--model.text-model={TEXT_MODEL}",
    "--model.text-layers=1",
    "--model.width=32",
    "--model.components=8",
    "--model.levels=scene",
    "--train.pretrain-batch=8",
    "--train.finetune-batch=4",
    "--train.validations=1",
]


@pytest.fixture(params=["run-format-1", "run-format-2"])
def run(request, tmp_path):
    directory = shutil.copytree(RELEASED / request.param, tmp_path / "run")
    shutil.copytree(TEXT_MODEL, directory / "text", dirs_exist_ok=True)
    (directory / "text/model.safetensors").unlink()  # A run's text directory has no weights.
    shutil.copyfile(directory / "last.safetensors", directory / "best.safetensors")
    return directory


def read_expected(directory):
    return read_json(directory / "expected.json")


def test_a_run_predicts_the_same_trajectories(run, houses, noise_maps):
    evaluator = Evaluator.from_run(RunDirectory(run), overrides=PathOverrides(houses.data, maps=noise_maps))
    actual = {
        trajectory.episode.id: [list(trajectory.path), trajectory.object_id]
        for trajectory in evaluator.get_trajectories()
    }
    assert actual == read_expected(run)["walks"]
    assert evaluator.predictions_path == run / "val_unseen.json"


def test_the_optimizer_state_of_every_parameter_is_restored(run):
    _, optimizer_state = read_training_checkpoint(run / "last.safetensors", PRESETS["small"].train)
    expected_norms = {migrate_tensor_name(name, 1): norm for name, norm in read_expected(run)["moments"].items()}
    actual_norms = {name: float(optimizer_state[name].abs().sum()) for name in expected_norms}
    assert actual_norms == pytest.approx(expected_norms, rel=1e-4)


@pytest.mark.parametrize("flags", [TRAIN_FLAGS, []], ids=["original command", "no settings"])
def test_a_run_resumes_and_warns_that_the_code_has_changed(run, houses, noise_maps, gsvln, flags):
    train = ["train", "--data", houses.data, "--maps", noise_maps, "--run", run, *flags]
    status, _, messages = gsvln(*train, f"--budget.steps={read_state(run / 'last.safetensors')['step']}")
    assert status == 0, messages
    assert "The code has changed" in messages
    assert "nothing is trained" in messages
    run_successfully(gsvln, *train, "--budget.steps=42")
    assert read_state(run / "last.safetensors")["step"] == 42
    optimizer_state = read_checkpoint(run / "last.safetensors", "optimiser.policy.")
    assert {int(value) for name, value in optimizer_state.items() if name.endswith(".step")} == {42}


def test_a_run_starts_from_it_with_the_original_command(run, houses, noise_maps, gsvln, tmp_path):
    train = ["train", "--data", houses.data, "--maps", noise_maps, "--run", tmp_path / "next", "--start-from", run]
    run_successfully(gsvln, *train, *TRAIN_FLAGS, "--budget.steps=1")
    assert RunDirectory(tmp_path / "next").read_metadata().config.model.align_words is False


def test_a_run_of_the_earlier_base_preset_keeps_its_size_and_schedule(run):
    content = read_json(run / "run.json")
    model = {"text_layers": 6, "width": 256, "layers": 2, "memory_layers": 1, "levels": ["scene", "view", "instance"]}
    train = {"pretrain_batch": 64, "finetune_batch": 32, "rate": 2e-3, "text_rate": 1e-4, "validations": 20}
    budget = {"steps": 40_000, "minutes": None}
    content["settings"]["model"] |= model | {"text_model": CHECKSUMS[MINILM]}
    content["settings"]["train"] |= train
    write_json(run / "run.json", content | {"budget": budget})
    command = parse_command(["train", "--run", str(run), "--preset=base"], ALL_COMMANDS)
    expected_config = RunDirectory(run).read_metadata().config
    assert command.config == replace(expected_config, model=replace(expected_config.model, text_model=MINILM))
    assert command.config.model.width == 256
    assert command.config.budget.steps == 40_000


@pytest.fixture
def maps(tmp_path):
    """Return a map directory that also holds the scan's graph, and no images."""
    return shutil.copytree(RELEASED / "maps-format-1", tmp_path / "maps")


def test_a_shard_of_format_1_decodes_to_the_same_arrays(maps):
    assert_released_arrays(maps)


def test_a_shard_of_format_1_needs_no_work(maps, gsvln):
    expected_bytes = (maps / "house0.h5").read_bytes()
    assert "Viewpoints built now: 0" in gsvln("maps", "--data", maps, "--out", maps)[2]
    assert (maps / "house0.h5").read_bytes() == expected_bytes


def test_its_tokens_are_pooled_again_without_images(maps, gsvln, monkeypatch):
    with Shard(maps / "house0.h5") as shard:
        expected_arrays = vars(shard.tokens(shard.viewpoints[1]))
    monkeypatch.setitem(STAGES, "tokens", replace(STAGES["tokens"], version=2))
    assert "Viewpoints built now: 2" in gsvln("maps", "--data", maps, "--out", maps, "--rebuild")[2]
    assert "Viewpoints built now: 0" in gsvln("maps", "--data", maps, "--out", maps)[2]
    with Shard(maps / "house0.h5") as shard:
        assert shard.tiers == ["embeddings", "gaussians", "tokens", "objects"]
        for name, array in expected_arrays.items():  # The last digit may differ between processors.
            np.testing.assert_allclose(getattr(shard.tokens(shard.viewpoints[1]), name), array, rtol=2e-3, atol=1e-4)
