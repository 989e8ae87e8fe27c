"""`maps`, `doctor` and the report share one resolved convention for each capture."""

import shutil
from dataclasses import replace

import numpy as np
import pytest

from gsvln import Maps, UserError
from gsvln.preprocess.cache_plan.tasks import MapBuildSpec
from gsvln.preprocess.config import CaptureConfig
from gsvln.preprocess.sources.captures import Captures
from gsvln.preprocess.sources.poses import records
from gsvln.preprocess.sources.poses.check import PoseCheck
from gsvln.preprocess.sources.poses.conventions import Convention
from gsvln.preprocess.sources.stored import read_stored_panorama
from gsvln.shared.data import DataDirectory
from tests.helpers.capture_scenes import POSITIONS_M, RAYS, ROTATIONS, load_inputs, render_ranges_m, write_capture
from tests.helpers.fakes import LIGHT_CONFIG, LIGHT_MAP_FLAGS
from tests.helpers.map_job import build_with_loaded_models

OPENCV_ROTATIONS = ROTATIONS * [1, -1, -1]


@pytest.fixture
def build_captures(worker, tmp_path):
    """Return a function that maps the buildings in data/ and returns the number of viewpoints built."""

    def run_build(rebuild=False):
        spec = MapBuildSpec.from_config(replace(LIGHT_CONFIG, source="equirect"))
        return build_with_loaded_models(Captures(tmp_path / "data"), spec, tmp_path / "maps", worker.models, rebuild)

    return run_build


def test_buildings_in_different_conventions_give_the_same_maps(build_captures, tmp_path, gsvln, monkeypatch):
    data = tmp_path / "data"
    write_capture(data / "documented", translations=POSITIONS_M[:2])
    planar_depths = 4000 * render_ranges_m() * np.abs(RAYS).max(-1)
    write_capture(data / "other", OPENCV_ROTATIONS, 100 * POSITIONS_M[:2], planar_depths)
    flags = "camera-axes RDF --capture.position-units-per-m 100 --capture.depth-kind cube --depth-units-per-m 4000"
    _, output, _ = gsvln("doctor", "--data", data, "--source", "equirect", "--no-forecast", *LIGHT_MAP_FLAGS)
    assert flags in output
    assert "problem: scan" not in output
    assert build_captures() == 4

    maps = Maps(tmp_path / "maps")
    expected, actual = (maps.render(scan, "v1", 1.0).depth_m for scan in maps.scans)
    assert np.nanmedian(np.abs(actual - expected)) < 0.03
    graphs = [DataDirectory(tmp_path / "maps").graph(scan) for scan in maps.scans]
    np.testing.assert_allclose(graphs[1].world_from_camera, graphs[0].world_from_camera)
    assert graphs[1].adjacent[0, 1]
    with maps.shard("documented") as documented, maps.shard("other") as other:
        expected_panorama = read_stored_panorama(documented, "v1", DataDirectory(data))
        actual_panorama = read_stored_panorama(other, "v1", DataDirectory(data))
    assert actual_panorama.colour.equal(expected_panorama.colour)
    np.testing.assert_allclose(actual_panorama.world_from_camera, expected_panorama.world_from_camera)

    monkeypatch.setattr(PoseCheck, "resolve_convention", lambda _: pytest.fail("the check ran again"))
    assert build_captures() == 0
    for path in [*data.glob("*/*/*.png")]:
        path.unlink()
    assert build_captures() == 0
    shutil.rmtree(tmp_path / "maps" / ".stamps")
    assert build_captures() == 0


def test_a_shard_built_without_the_check_is_stale_only_if_it_was_misread(build_captures, tmp_path):
    write_capture(tmp_path / "data" / "correct", translations=POSITIONS_M[:2])
    write_capture(tmp_path / "data" / "misread", ROTATIONS.mT, POSITIONS_M[:2])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(PoseCheck, "resolve_convention", lambda _: (Convention(), False))
        patch.setattr(records, "CHECK_VERSION", 0)
        assert build_captures() == 4
    with pytest.raises(UserError, match=r"incomplete because of the errors above: misread\."):
        build_captures()
    assert build_captures(rebuild=True) == 2
    assert DataDirectory(tmp_path / "maps").graph("misread").adjacent[0, 1]


def test_a_stated_convention_persists_until_the_pose_files_change(tmp_path):
    def resolve_convention(**stated):
        inputs = load_inputs(tmp_path / "room", no_depth=True, capture=CaptureConfig(**stated))
        return records.resolve_capture(*inputs, tmp_path / "maps", save=True).convention

    write_capture(tmp_path / "room", OPENCV_ROTATIONS)
    assert resolve_convention(camera_axes="RDF") == Convention(camera_axes="RDF")
    assert resolve_convention() == Convention(camera_axes="RDF")
    write_capture(tmp_path / "room")
    assert resolve_convention() == Convention()


def test_changed_depth_is_checked_again(tmp_path):
    for units, expected in ((512, 512), (1000, None)):
        write_capture(tmp_path / "room", depths=units * render_ranges_m())
        record = records.resolve_capture(*load_inputs(tmp_path / "room"), tmp_path / "maps", save=True)
        assert record.convention.depth_units_per_m == expected
