"""The calls of docs/python-api.md, on maps that were built from the synthetic houses."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from gsvln import Agent, Maps, UserError
from gsvln.jobs.demo.house import build_house
from gsvln.jobs.demo.ray_casting import render_house
from gsvln.navigator.evaluation.evaluator import Evaluator
from gsvln.navigator.runs.directory import RunDirectory
from gsvln.shared.geometry import compute_view_rotation

MANUAL_PATH = Path(__file__).parents[2] / "docs" / "python-api.md"


def test_the_examples_in_the_manual_run(houses, house_maps, mapped_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("out/demo/runs").mkdir(parents=True)
    Path("out/demo/data").symlink_to(houses.data)
    Path("out/demo/maps").symlink_to(house_maps)
    Path("out/demo/runs/r2r").symlink_to(mapped_run)
    namespace = {}
    for block in re.findall(r"```python(.*?)```", MANUAL_PATH.read_text(), re.S):
        exec(block, namespace)
    assert namespace["route"].viewpoints[0] == namespace["viewpoint"]
    assert len(namespace["matches"]) == 3
    assert namespace["image"].colour.shape == (480, 640, 3)


def test_the_package_exports_its_classes_without_importing_torch_first():
    program = """
import sys, gsvln
assert "torch" not in sys.modules
assert gsvln.NavigationPolicy is gsvln.navigator.extend.NavigationPolicy
assert "gsvln.preprocess" not in sys.modules
assert all(getattr(gsvln, name).__name__ == name for name in gsvln.__all__)
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_a_rendered_view_matches_the_ray_cast_ground_truth(house_maps):
    house = build_house("house0", np.random.default_rng(0))
    focal_px = 60 / np.tan(np.pi / 6)
    expected = render_house(house, house.positions_m[3], compute_view_rotation(2.2, -0.3), focal_px, 160, 120)
    image = Maps(house_maps).render("house0", house.viewpoints[3], 2.2, -0.3, 160, 120)
    assert np.abs(image.colour - expected.colour.astype(float)).mean() < 15
    assert np.nanmedian(np.abs(image.depth_m / expected.depth_m - 1)) < 0.2  # These maps are very coarse.


def test_an_agent_reproduces_the_trajectories_of_evaluation(mapped_run, houses):
    agent = Agent(mapped_run)
    viewpoints = houses.graph("house1").viewpoints
    for trajectory in Evaluator.from_run(RunDirectory(mapped_run)).get_trajectories()[:8]:
        episode = trajectory.episode
        route = agent.navigate(episode.instruction, "house1", viewpoints[trajectory.path[0]], episode.heading)
        assert route.viewpoints == [viewpoints[node] for node in trajectory.path]
        assert route.object_id is None


def test_unknown_ids_raise_user_errors(house_maps, mapped_run):
    with pytest.raises(UserError, match="Did you mean house1"):
        Maps(house_maps).viewpoints("hous1")
    with pytest.raises(UserError, match="no viewpoint attic"):
        Agent(mapped_run).navigate("Stop.", "house1", "attic")
