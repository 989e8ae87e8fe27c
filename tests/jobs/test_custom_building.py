"""Maps of a user's building: from equirectangular captures, without depth, and under a navigator trained elsewhere."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from gsvln import Environment, Maps, UserError
from gsvln.preprocess.cache_plan.tasks import MapBuildSpec
from gsvln.preprocess.sources.captures import Captures
from gsvln.shared.data import DataDirectory
from gsvln.shared.files import write_json
from gsvln.shared.graph_io import write_graph
from gsvln.shared.store import TierData, write_shard
from tests.helpers.capture_scenes import write_marked_viewpoint
from tests.helpers.fakes import LIGHT_CONFIG, LIGHT_MAP_FLAGS, write_random_shards
from tests.helpers.map_job import build_with_loaded_models


@pytest.fixture
def viewpoint_directory(tmp_path):
    return write_marked_viewpoint(tmp_path / "flat" / "hall")


@pytest.fixture
def build_captures(worker, tmp_path):
    """Return a function that maps the buildings in `tmp_path`, and returns the number of viewpoints built."""

    def run_build(rebuild=False, skip_corrupt_depth=False):
        spec = MapBuildSpec.from_config(replace(LIGHT_CONFIG, source="equirect"), None, skip_corrupt_depth)
        return build_with_loaded_models(Captures(tmp_path), spec, tmp_path / "maps", worker.models, rebuild)

    return run_build


def test_a_directory_of_buildings_is_mapped_once(viewpoint_directory, build_captures, tmp_path):
    assert build_captures() == 1
    assert build_captures() == 0
    assert Maps(tmp_path / "maps").render("flat", "hall", -np.pi / 2).depth_m[240, 320] == pytest.approx(1.5, abs=0.1)


def test_replacing_an_image_with_another_file_type_is_detected(viewpoint_directory, build_captures):
    build_captures()
    Image.new("RGB", (256, 128), "blue").save(viewpoint_directory / "rgb.jpg")
    (viewpoint_directory / "rgb.png").unlink()
    with pytest.raises(UserError, match=r"rgb.jpg\) has changed"):
        build_captures()
    assert build_captures(rebuild=True) == 1
    assert build_captures() == 0


def test_an_invalid_pose_fails_only_its_building(viewpoint_directory, build_captures, tmp_path):
    shutil.copytree(viewpoint_directory.parent, tmp_path / "valid")
    (viewpoint_directory / "tran.txt").write_text("not a number")
    with pytest.raises(UserError, match=r"incomplete.*flat"):
        build_captures()
    assert Maps(tmp_path / "maps").scans == ["valid"]


def test_skipping_an_empty_depth_image_gives_a_map_without_gaussians(viewpoint_directory, build_captures, tmp_path):
    Image.new("I;16", (256, 128)).save(viewpoint_directory / "depth.png")
    assert build_captures(skip_corrupt_depth=True) == 1
    with Maps(tmp_path / "maps").shard("flat") as shard:
        assert shard.read_notes("tokens")[0]["skipped"] == ["hall/depth.png"]
        assert len(shard.gaussians("hall").means_m) == 0


def test_skyboxes_without_depth_give_views_and_instances(job, gsvln):
    shutil.rmtree(job.maps)
    shutil.rmtree(job.scan / "undistorted_depth_images")
    shutil.rmtree(job.scan / "undistorted_camera_parameters")
    doctor_arguments = ["doctor", "--data", job.data, "--no-forecast", *LIGHT_MAP_FLAGS]
    assert "`gsvln maps --no-depth`" in gsvln(*doctor_arguments)[1]
    assert "depth" not in gsvln(*doctor_arguments, "--no-depth")[1].replace(str(job.data), "")
    assert len(job.run_build(config=replace(LIGHT_CONFIG, no_depth=True))) == 2

    maps = Maps(job.maps)
    tokens = maps.tokens("house0", job.viewpoints[0])
    assert len(maps.gaussians("house0", job.viewpoints[0]).means_m) == 0
    assert np.isnan(tokens.instance_centres_m).all()
    assert np.linalg.norm(tokens.instance_directions, axis=1) == pytest.approx(1, abs=0.01)
    assert maps.query("a wall")[0].range_m is None
    assert maps.objects("house0")[0].low_m is None
    for flags in ([], ["--no-depth"]):
        assert "built now: 0" in gsvln("maps", "--data", job.data, "--out", job.maps, *flags)[2]


@pytest.fixture
def evaluate_with_settings(house_maps, mapped_run, gsvln, tmp_path):
    """Return a function that evaluates the run on a copy of its maps with overridden token settings."""

    def run_evaluation(overrides):
        with Maps(house_maps).shard("house1") as shard:
            tokens = TierData(shard.read_settings("tokens") | overrides, list(map(shard.tokens, shard.viewpoints)))
            write_shard(tmp_path / "maps/house1.h5", "house1", shard.viewpoints, shard.positions_m, tokens)
        return gsvln("eval", "--run", mapped_run, "--maps", tmp_path / "maps", "--out", tmp_path / "out")

    return run_evaluation


def test_a_navigator_accepts_compatible_features(evaluate_with_settings):
    status, _, messages = evaluate_with_settings({"source": "equirect", "depth_units_per_m": 4000})
    assert status == 0
    assert "differ from the training maps" not in messages
    status, _, messages = evaluate_with_settings({"seed": {"gaussians": 9}})
    assert status == 0
    assert "differ from the training maps" in messages
    assert "seed.gaussians" in messages


@pytest.mark.parametrize(
    ("name", "value"), [("clip", {"model": "another"}), ("no_depth", True), ("group", {}), ("algorithm", 2)]
)
def test_a_navigator_rejects_incompatible_features(evaluate_with_settings, name, value):
    status, _, messages = evaluate_with_settings({name: value})
    assert status == 1
    assert f"maps.tokens.{name}" in messages


def test_a_navigator_runs_on_a_graph_in_the_maps_directory(houses, trained, gsvln, tmp_path):
    graph = replace(houses.graph("house1"), scan="home")
    write_graph(tmp_path / "connectivity/home_connectivity.json", graph)
    write_random_shards(DataDirectory(tmp_path), tmp_path, objects=False)
    episodes_path = tmp_path / "episodes.json"
    write_json(episodes_path, [{"scan": "home", "start": graph.viewpoints[0], "instruction": "Go."}])
    assert gsvln("eval", "--run", trained, "--maps", tmp_path, "--episodes", episodes_path, "--out", tmp_path)[0] == 0
    assert Environment(tmp_path, tmp_path, split=episodes_path).reset().candidates
