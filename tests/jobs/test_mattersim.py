"""MatterSim as an image source and as a replay check. Most of these tests require it to be installed."""

import importlib.util
import shutil
import subprocess
import sys

import numpy as np
import pytest

from gsvln import Maps
from gsvln.navigator.environment.tasks import TASKS, load_split
from gsvln.navigator.evaluation.replay import replay_in_mattersim
from gsvln.shared.files import read_json
from tests.helpers.fakes import LIGHT_MAP_FLAGS

HAS_MATTERSIM = importlib.util.find_spec("MatterSim") is not None
requires_mattersim = pytest.mark.skipif(not HAS_MATTERSIM, reason="MatterSim is not installed")


def run_in_subprocess(*arguments):
    """Isolate a command, because MatterSim loads connectivity graphs only once per process."""
    return subprocess.run([sys.executable, "-m", "gsvln", *arguments], capture_output=True, text=True, check=False)


@pytest.mark.skipif(HAS_MATTERSIM, reason="MatterSim is installed")
def test_without_mattersim_its_flags_say_how_to_install_it(houses, gsvln):
    assert "Matterport3DSimulator" in gsvln("maps", "--data", houses.data, "--source=mattersim")[2]
    assert "Matterport3DSimulator" in gsvln("doctor", "--data", houses.data, "--source=mattersim")[2]
    assert "Matterport3DSimulator" in gsvln("eval", "--replay=mattersim")[2]


@requires_mattersim
def test_mattersims_renderings_give_nearly_the_same_map_as_the_files(samples, tmp_path):
    data_directory = tmp_path / "data"
    shutil.copytree(samples / "living-room-prepared", data_directory, ignore=shutil.ignore_patterns("scans.txt"))
    arguments = ["maps", "--data", data_directory, *LIGHT_MAP_FLAGS]
    tokens = []
    for source_name in ("matterport", "mattersim"):
        assert run_in_subprocess(*arguments, "--out", tmp_path / source_name, "--source", source_name).returncode == 0
        maps = Maps(tmp_path / source_name)
        tokens.append(maps.tokens(maps.scans[0], *maps.viewpoints(maps.scans[0])))
    expected, actual = tokens
    assert (expected.view_clip * actual.view_clip).sum(1).min() > 0.95
    assert np.nanmedian(np.abs(expected.view_geometry - actual.view_geometry)[:, 0]) < 0.1
    conflicting_run = run_in_subprocess(*arguments, "--out", tmp_path / "mattersim", "--source", "matterport")
    assert "source: expected mattersim" in conflicting_run.stderr


@requires_mattersim
def test_mattersim_replays_predicted_trajectories_and_detects_an_invalid_one(trained, houses):
    replay = run_in_subprocess("eval", "--run", trained, "--replay=mattersim")
    assert replay.returncode == 0
    assert "MatterSim agrees with all" in replay.stderr
    prediction = next(entry for entry in read_json(trained / "val_unseen.json") if len(entry["trajectory"]) > 1)
    prediction["trajectory"][1][1] += np.pi
    [error] = replay_in_mattersim([prediction], load_split(houses, TASKS["r2r"], "val_unseen"), houses)
    assert "MatterSim has no edge" in error
