"""A project directory written by released versions. An expected.json holds that version's results.

Commit 4fd2eb1 (0.4.0) built the shards, with every tier and a tiny encoder of random weights. On them, f321a9d (0.3.0)
trained run-format-3 and 4fd2eb1 trained run-format-4. Both are REVERIE policies with every level and transformer layer
that their version has, and the second matches words to features.
"""

import shutil
from dataclasses import asdict, replace
from pathlib import Path

import pytest
import torch

from gsvln.navigator import config as navigator_config
from gsvln.navigator.evaluation.evaluator import Evaluator
from gsvln.navigator.runs.checkpoints import read_checkpoint, read_state, read_training_checkpoint
from gsvln.navigator.runs.directory import RunDirectory
from gsvln.preprocess.cache_plan.tasks import MapBuildSpec
from gsvln.preprocess.stages import select_versions
from gsvln.shared.files import compute_fingerprint, read_json
from gsvln.shared.records import TIERS
from tests.helpers.released_presets import MAP_PRESETS_0_4
from tests.helpers.released_shards import assert_released_arrays
from tests.helpers.run_commands import run_successfully

RELEASED = Path(__file__).parents[1] / "released"
TEXT_MODEL = RELEASED / "run-format-1" / "text"
PRESETS = read_json(RELEASED / "presets-0.4.0.json")
TRAIN_FLAGS = [
    "--preset=small",
    "--task=reverie",
    f"--model.text-model={TEXT_MODEL}",
    "--model.text-layers=1",
    "--model.width=32",
    "--model.components=8",
    "--model.layers=1",
    "--model.memory-layers=1",
    "--model.level-layers=1",
    "--train.pretrain-batch=8",
    "--train.finetune-batch=4",
    "--train.validations=1",
]


@pytest.fixture
def project(tmp_path):
    return shutil.copytree(RELEASED / "project-0.4.0", tmp_path / "project")


@pytest.fixture(params=["run-format-3", "run-format-4"])
def run(request, project):
    directory = project / request.param
    shutil.copytree(TEXT_MODEL, directory / "text", ignore=shutil.ignore_patterns("*.safetensors"))
    shutil.copyfile(directory / "last.safetensors", directory / "best.safetensors")
    return directory


def test_a_released_run_predicts_the_same_trajectories(run):
    trajectories = Evaluator.from_run(RunDirectory(run)).get_trajectories()
    actual = {trajectory.episode.id: [list(trajectory.path), trajectory.object_id] for trajectory in trajectories}
    assert actual == read_json(run / "expected.json")["walks"]


def test_a_released_run_restores_the_optimizer_state_of_every_parameter(run):
    _, moments = read_training_checkpoint(run / "last.safetensors", navigator_config.PRESETS["small"].train)
    expected = read_json(run / "expected.json")["moments"]
    assert {name: float(moments[name].abs().sum()) for name in expected} == pytest.approx(expected, rel=1e-4)


def test_a_released_run_resumes_with_its_original_command(run, project, gsvln):
    levels = read_json(run / "run.json")["settings"]["model"]["levels"]
    paths = ["--data", project / "data", "--maps", project / "maps", "--run", run]
    status, _, messages = gsvln("train", *paths, *TRAIN_FLAGS, "--budget.steps=31", "--model.levels", *levels)
    assert status == 0, messages
    assert read_state(run / "last.safetensors")["step"] == 31
    optimizer_state = read_checkpoint(run / "last.safetensors", "optimiser.policy.")
    assert {int(value) for name, value in optimizer_state.items() if name.endswith(".step")} == {31}


def test_a_released_run_resumes_without_flags_to_the_same_weights(run, project, gsvln):
    copied_run = shutil.copytree(run, project / "copy")
    levels = read_json(run / "run.json")["settings"]["model"]["levels"]
    run_successfully(gsvln, "train", "--run", run, *TRAIN_FLAGS, "--budget.steps=31", "--model.levels", *levels)
    run_successfully(gsvln, "train", "--run", copied_run, "--budget.steps=31")
    expected_tensors = read_checkpoint(run / "last.safetensors")
    torch.testing.assert_close(read_checkpoint(copied_run / "last.safetensors"), expected_tensors)


def test_a_released_shard_decodes_to_the_same_arrays(project):
    assert_released_arrays(project / "maps")


def test_released_shards_without_their_images_need_no_work(project, gsvln):
    expected_bytes = (project / "maps" / "house0.h5").read_bytes()
    status, _, messages = gsvln("maps", "--data", project / "data", "--out", project / "maps")
    assert status == 0, messages
    assert (project / "maps" / "house0.h5").read_bytes() == expected_bytes


@pytest.mark.parametrize("preset", PRESETS["maps"])
def test_the_released_settings_of_a_map_preset_keep_their_fingerprints(preset):
    spec = MapBuildSpec.from_config(MAP_PRESETS_0_4[preset])
    spec = replace(spec, all_settings=spec.all_settings | select_versions({}))
    assert {tier: compute_fingerprint(spec.get_tier_settings(tier)) for tier in TIERS} == PRESETS["maps"][preset]


@pytest.mark.parametrize("preset", PRESETS["navigator"])
def test_a_navigator_preset_keeps_its_released_values(preset):
    actual = asdict(navigator_config.PRESETS[preset])
    for section, expected in PRESETS["navigator"][preset].items():
        actual_values = {name: actual[section][name] for name in expected}
        assert compute_fingerprint(actual_values) == compute_fingerprint(expected), section
