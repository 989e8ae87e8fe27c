"""`MatterportSource` reads raw and prepared files as users store them, and names invalid files."""

import shutil
import sys
import zipfile
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.spatial.transform import Rotation

from gsvln.jobs.demo.house import build_house
from gsvln.jobs.demo.ray_casting import render_house
from gsvln.preprocess.cameras import Cameras
from gsvln.preprocess.config import MapConfig
from gsvln.preprocess.sources import layouts
from gsvln.preprocess.sources.calibration import FrameCalibration
from gsvln.preprocess.sources.matterport_source import MatterportSource
from gsvln.preprocess.sources.mattersim_source import MatterSimSource
from gsvln.shared.errors import UserError
from gsvln.shared.geometry import compute_view_rotation
from tests.helpers.fakes import copy_first_viewpoints

VIEWPOINT = "house000".ljust(32, "0")
COLOUR_NAMES = layouts.list_raw_colour_names(VIEWPOINT)
DEPTH_NAMES = layouts.list_raw_depth_names(VIEWPOINT)
CONF_NAME = layouts.get_conf_name("house0")


@pytest.fixture
def source(houses, tmp_path):
    return MatterportSource(copy_first_viewpoints(houses, tmp_path / "mes données", 1))


@pytest.fixture
def scan_directory(source):
    return source.data.scans / "house0"


def load_viewpoint(source):
    return source.load_scan("house0").get_viewpoint(0)


def read_panorama(source):
    return source.read_rgbd(load_viewpoint(source))[0]


def read_with_tilted_pose(source, tilt_degrees):
    posed = load_viewpoint(source)
    pose = posed.world_from_camera.copy()
    pose[:3, :3] = pose[:3, :3] @ Rotation.from_euler("xz", [tilt_degrees, -tilt_degrees / 2], degrees=True).as_matrix()
    return source.read_rgbd(replace(posed, world_from_camera=pose))[0]


def assert_same_panorama(actual, expected):
    assert actual.colour.equal(expected.colour)
    torch.testing.assert_close(actual.range_m, expected.range_m, equal_nan=True, rtol=0, atol=0)


def test_a_view_sampled_from_the_raw_download_matches_a_direct_rendering(source):
    house = build_house("house0", np.random.default_rng(0))
    rotation = compute_view_rotation(2.2, -0.4)
    expected = render_house(house, house.positions_m[0], rotation, 200, 320, 240)
    panorama = read_panorama(source)
    camera = Cameras.from_fov(rotation[None], 0.6, 320, 240, torch.device("cpu"))
    assert np.abs(255 * panorama.sample_colours(camera)[0].permute(1, 2, 0).numpy() - expected.colour).mean() < 2
    assert np.nanquantile(np.abs(panorama.sample_depths_m(camera)[0].numpy() - expected.depth_m), 0.9) < 0.015
    assert panorama.range_m[1:5].isnan().float().mean() < 0.01
    assert panorama.range_m[[0, 5], 256, 256].isnan().all()  # No depth frame covers the poles.


def test_the_principal_point_of_a_conf_is_measured_from_the_bottom_left_pixel():
    calibration = FrameCalibration(np.array([[1000, 0, 630.0], [0, 1000, 509.202], [0, 0, 1]]), np.eye(4))
    assert calibration.compute_intrinsics(1024)[:2, 2] == pytest.approx([630.5, 513.798 + 0.5])


def test_a_tilted_graph_pose_leaves_the_geometry_registered_with_the_skybox(source):
    expected = read_panorama(source).resample_faces(128)
    actual = read_with_tilted_pose(source, 2).to(torch.device("cpu")).resample_faces(128)
    torch.testing.assert_close(actual.cameras.world_from_camera, expected.cameras.world_from_camera, atol=2e-3, rtol=0)
    assert (actual.depth_m - expected.depth_m).abs().nanquantile(0.9) < 0.005


def test_a_graph_pose_far_from_the_tripod_axis_is_rejected(source):
    with pytest.raises(UserError, match=r"house0\.conf turns .* from the vertical"):
        read_with_tilted_pose(source, 40)


def test_prepared_files_give_the_same_panorama_and_raw_files_take_precedence(source, scan_directory):
    expected = read_panorama(source)
    colour_strip = np.hstack(expected.colour.numpy())
    Image.fromarray(colour_strip).save(scan_directory / layouts.get_prepared_colour_name(VIEWPOINT), quality=95)
    depth_strip = np.hstack((4000 * expected.range_m.nan_to_num()).round().numpy().astype(np.uint16))
    Image.fromarray(depth_strip).save(scan_directory / layouts.get_prepared_depth_name(VIEWPOINT))
    assert_same_panorama(read_panorama(source), expected)
    for name in COLOUR_NAMES + DEPTH_NAMES:
        (scan_directory / name).unlink()
    actual = read_panorama(source)
    assert (actual.colour.float() - expected.colour).abs().mean() < 1.5
    torch.testing.assert_close(actual.range_m, expected.range_m, equal_nan=True, atol=2e-4, rtol=0)


def test_the_mattersim_source_requires_prepared_files_even_if_raw_ones_exist(source):
    mattersim_source = MatterSimSource(source.data, MapConfig(source="mattersim"))
    posed = load_viewpoint(mattersim_source)
    colour_problem, depth_problem = mattersim_source.find_input_problems(posed)
    assert f"{layouts.get_prepared_colour_name(VIEWPOINT)} is missing" in colour_problem
    assert f"{layouts.get_prepared_depth_name(VIEWPOINT)} is missing" in depth_problem
    with pytest.raises(UserError, match=r"skybox_small\.jpg is missing.*--source matterport"):
        mattersim_source.read_rgbd(posed)


def test_the_mattersim_source_converts_renderings_to_rgb_and_range(source, scan_directory, monkeypatch):
    Image.new("RGB", (384, 64), "white").save(scan_directory / layouts.get_prepared_colour_name(VIEWPOINT))
    Image.new("I;16", (384, 64)).save(scan_directory / layouts.get_prepared_depth_name(VIEWPOINT))
    state = Mock(rgb=np.full((512, 512, 3), [10, 20, 30], np.uint8), depth=np.full((512, 512, 1), 8000, np.uint16))
    simulator = Mock(**{"getState.return_value": [state]})
    monkeypatch.setitem(sys.modules, "MatterSim", Mock(Simulator=lambda: simulator))
    mattersim_source = MatterSimSource(source.data, MapConfig(source="mattersim"))
    posed = load_viewpoint(mattersim_source)
    panorama, _ = mattersim_source.read_rgbd(posed)
    assert panorama.colour[0, 0, 0].tolist() == [30, 20, 10]
    assert panorama.range_m[1, 256, 256] == pytest.approx(2, abs=0.01)
    assert panorama.range_m[1, 0, 0] == pytest.approx(2 * np.sqrt(3), abs=0.01)
    assert list(posed.files.get_hashes()) == mattersim_source.list_input_names(posed.files, VIEWPOINT, with_depth=True)
    simulator.newEpisode.side_effect = ValueError("no such file")
    with pytest.raises(UserError, match="not found by MatterSim"):
        mattersim_source.read_rgbd(posed)


def move_into_nested_directory(scan_directory):
    temporary_directory = scan_directory.rename(scan_directory.with_name("inner"))
    scan_directory.mkdir()
    temporary_directory.rename(scan_directory / "house0")


def move_into_zips(scan_directory):
    for download_type in layouts.DOWNLOAD_TYPES:
        with zipfile.ZipFile(scan_directory / f"{download_type}.zip", "w", zipfile.ZIP_DEFLATED) as archive:
            for path in (scan_directory / download_type).iterdir():
                archive.writestr(f"house0//{download_type}/{path.name}", path.read_bytes())
        shutil.rmtree(scan_directory / download_type)


def save_conf_with_bom_and_crlf(scan_directory):
    conf_path = scan_directory / CONF_NAME
    conf_path.write_text(conf_path.read_text(), encoding="utf-8-sig", newline="\r\n")


@pytest.mark.parametrize("convert_scan", [move_into_nested_directory, move_into_zips, save_conf_with_bom_and_crlf])
def test_common_storage_variants_give_the_same_panorama(source, scan_directory, convert_scan):
    expected = read_panorama(source)
    convert_scan(scan_directory)
    assert_same_panorama(read_panorama(source), expected)


def test_a_zip_is_opened_once_until_it_is_replaced(source, scan_directory, monkeypatch):
    move_into_zips(scan_directory)
    files = source.list_files("house0")
    with monkeypatch.context() as patch:
        open_zip = Mock(wraps=zipfile.ZipFile)
        patch.setattr(zipfile, "ZipFile", open_zip)
        assert len({files.read_bytes(name) for name in DEPTH_NAMES}) == 18
    assert open_zip.call_count == 1
    with zipfile.ZipFile(scan_directory / "undistorted_depth_images.zip", "w") as archive:
        archive.writestr(DEPTH_NAMES[0], b"replaced")
    assert source.list_files("house0").read_bytes(DEPTH_NAMES[0]) == b"replaced"


def truncate_file(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def downscale_image(path):
    Image.open(path).resize((160, 128), Image.Resampling.NEAREST).save(path)


@pytest.mark.parametrize(
    ("name", "corrupt_file", "message"),
    [
        (DEPTH_NAMES[7], truncate_file, "truncated"),
        (COLOUR_NAMES[2], truncate_file, "truncated"),
        (DEPTH_NAMES[0], lambda path: path.unlink(), "missing"),
        (COLOUR_NAMES[5], lambda path: path.unlink(), "missing"),
        (CONF_NAME, lambda path: path.write_text("dataset matterport"), "no pose"),
        (DEPTH_NAMES[3], lambda path: Image.new("L", (320, 256)).save(path), "16-bit"),
        (DEPTH_NAMES[3], downscale_image, "resized"),
        (DEPTH_NAMES[3], lambda path: Image.new("1", (9000, 9000)).save(path), "limit"),
    ],
)
def test_an_invalid_file_is_reported_by_name(source, scan_directory, name, corrupt_file, message):
    corrupt_file(scan_directory / name)
    with pytest.raises(UserError, match=f"scan house0: {name} .*{message}"):
        read_panorama(source)


def test_a_black_panorama_is_rejected_but_one_black_face_is_not(source, scan_directory):
    Image.new("RGB", (64, 64)).save(scan_directory / COLOUR_NAMES[0])
    assert not read_panorama(source).colour[0].any()
    for name in COLOUR_NAMES:
        Image.new("RGB", (64, 64)).save(scan_directory / name)
    with pytest.raises(UserError, match=f"{VIEWPOINT}.*entirely black"):
        read_panorama(source)


def test_a_depth_frame_of_zeros_is_unmeasured_and_not_corrupt(source, scan_directory):
    unmeasured_count = read_panorama(source).range_m.isnan().sum()
    Image.fromarray(np.zeros((256, 320), np.uint16)).save(scan_directory / DEPTH_NAMES[8])
    panorama, skipped_names = source.read_rgbd(load_viewpoint(source))
    assert panorama.range_m.isnan().sum() > unmeasured_count
    assert not (panorama.range_m < 0.5).any()
    assert not skipped_names
