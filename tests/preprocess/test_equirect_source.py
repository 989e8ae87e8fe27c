"""`EquirectSource` reads captures as cameras and renderers save them, and names invalid files."""

import shutil

import numpy as np
import OpenEXR
import pytest
import torch
from PIL import ExifTags, Image

from gsvln.preprocess.cameras import Cameras
from gsvln.preprocess.config import MapConfig
from gsvln.preprocess.sources.base import PosedScan
from gsvln.preprocess.sources.equirect_source import EquirectSource
from gsvln.shared import geometry
from gsvln.shared.data import DataDirectory
from gsvln.shared.errors import UserError
from tests.helpers.capture_scenes import write_marked_viewpoint
from tests.helpers.samples import read_sample_panorama

VIEWS = Cameras.from_fov(geometry.WORLD_FROM_VIEWS, geometry.VIEW_TAN_HALF_HEIGHT, 80, 60, torch.device("cpu"))
NORTH_VIEW = 12
WEST_VIEW = 21


def read_capture(directory, node=0, **settings):
    """Return one panorama and all positions, in the documented convention and without the pose check."""
    source = EquirectSource(DataDirectory(directory), MapConfig(source="equirect", **settings))
    graph = source.data.graph(source.data.scan_ids[0])
    scan = PosedScan(graph, source.list_files(graph.scan))
    return source.read_rgbd(scan.get_viewpoint(node))[0], graph.positions_m


def make_image_editor(transform, orientation=1):
    """Return a function that applies `transform` to an image file, and saves it with the EXIF `orientation`."""

    def rewrite_image(path):
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        Image.fromarray(transform(np.asarray(Image.open(path)))).save(path, exif=exif)

    return rewrite_image


def save_exr(path, **channels):
    OpenEXR.File({}, channels).write(str(path))


@pytest.fixture
def viewpoint_directory(tmp_path):
    return write_marked_viewpoint(tmp_path / "flat" / "hall")


def test_a_capture_has_the_world_pose_computed_by_hand(viewpoint_directory):
    panorama, positions_m = read_capture(viewpoint_directory.parent)
    views = [WEST_VIEW, NORTH_VIEW]
    assert positions_m.tolist() == [[1, -3, 2]]
    assert panorama.sample_colours(VIEWS)[views, :, 30, 40].round().tolist() == [[1, 0, 0], [0, 1, 0]]
    assert panorama.sample_depths_m(VIEWS)[views, 30, 40].tolist() == pytest.approx([1.5, 3], abs=0.01)


def test_resampling_preserves_holes_and_depth_edges(viewpoint_directory):
    range_m = read_capture(viewpoint_directory.parent)[0].range_m
    assert range_m[0, 256, 256].isnan()
    is_between_surfaces = ((range_m - 1.5).abs() > 0.05) & ((range_m - 3).abs() > 0.1)
    assert not is_between_surfaces.any()


@pytest.mark.parametrize(
    ("name", "edit_file", "settings"),
    [
        ("rgb.png", make_image_editor(lambda pixels: np.rot90(pixels, 2), 3), {}),
        ("rgb.png", make_image_editor(np.rot90, 6), {}),
        ("depth.png", make_image_editor(np.rot90, 6), {}),
        ("rgb.png", make_image_editor(lambda pixels: pixels.astype(np.uint16) * 257), {}),
        ("depth.png", make_image_editor(lambda depth: np.where(depth, depth, 65535)), {}),
        ("depth.png", make_image_editor(lambda depth: 4 * depth), {"depth_units_per_m": 4000}),
        ("depth.png", lambda path: path.rename(path.with_name("Depth.PNG")), {}),
    ],
)
def test_common_file_variants_give_the_same_panorama(viewpoint_directory, name, edit_file, settings):
    # PIL writes 16 bits only for grayscale.
    make_image_editor(lambda pixels: pixels[..., 0])(viewpoint_directory / "rgb.png")
    expected, _ = read_capture(viewpoint_directory.parent)
    edit_file(viewpoint_directory / name)
    actual, _ = read_capture(viewpoint_directory.parent, **settings)
    assert actual.colour.equal(expected.colour)
    torch.testing.assert_close(actual.range_m, expected.range_m, equal_nan=True)


@pytest.mark.parametrize(
    ("name", "save_depth"),
    [
        ("depth.npy", np.save),
        ("depth.npy", lambda path, depth: np.save(path, np.where(depth, depth, np.nan).astype(">f8")[..., None])),
        ("depth.exr", lambda path, depth: save_exr(path, Y=depth.astype(np.float16))),
        ("Depth.EXR", lambda path, depth: save_exr(path, R=0 * depth, Z=np.where(depth, depth, np.float32(1e10)))),
        ("depth.exr", lambda path, depth: save_exr(path, R=depth, G=depth, B=depth, A=np.ones_like(depth))),
    ],
)
def test_float_depth_in_metres_gives_the_same_panorama(viewpoint_directory, name, save_depth):
    building_directory = viewpoint_directory.parent
    expected, _ = read_capture(building_directory)
    depth_m = np.asarray(Image.open(viewpoint_directory / "depth.png")) / np.float32(1000)
    (viewpoint_directory / "depth.png").unlink()
    path = viewpoint_directory / name
    save_depth(path, depth_m)
    torch.testing.assert_close(read_capture(building_directory)[0].range_m, expected.range_m, equal_nan=True)
    save_depth(path, 1000 * depth_m)
    with pytest.raises(UserError, match=r"read as metres.*--depth-units-per-m"):
        read_capture(building_directory)
    path.write_bytes(path.read_bytes()[:-50])
    with pytest.raises(UserError, match=f"{name} is truncated"):
        read_capture(building_directory)


def test_pose_files_are_optional_only_for_a_single_panorama(viewpoint_directory):
    for name in ("rot.txt", "tran.txt"):
        (viewpoint_directory / name).unlink()
    for directory in (viewpoint_directory.parent, viewpoint_directory):
        panorama, positions_m = read_capture(directory)
        assert not positions_m.any()
        assert panorama.sample_colours(VIEWS)[NORTH_VIEW, :, 30, 40].round().tolist() == [1, 0, 0]
    shutil.copytree(viewpoint_directory, viewpoint_directory.with_name("kitchen"))
    with pytest.raises(UserError, match=r"rot\.txt"):
        read_capture(viewpoint_directory.parent)


@pytest.mark.parametrize(
    ("name", "corrupt_file", "message"),
    [
        ("rot.txt", lambda path: path.write_text("1 0 0 0 1 0 0 0 -1"), "not a rotation"),
        ("tran.txt", lambda path: path.write_text("1,5 2,5 3,5"), "must contain 3 numbers"),
        ("depth.png", lambda path: Image.new("L", (256, 128)).save(path), "16-bit"),
        ("depth.png", lambda path: Image.new("I;16", (128, 128)).save(path), "twice as wide"),
        ("depth.png", lambda path: path.unlink(), "missing.*--no-depth"),
        ("rgb.png", lambda path: path.unlink(), "missing"),
        ("rgb.png", lambda path: shutil.copyfile(path, path.with_name("rgb.jpg")), "Keep only the one"),
        ("depth.png", make_image_editor(np.zeros_like), "no valid depth.*--skip-corrupt-depth"),
        ("depth.png", make_image_editor(lambda depth: 4 * depth), "4.8. m below.*--depth-units-per-m"),
        ("depth.png", make_image_editor(lambda depth: depth // 10), "0.1. m below.*--depth-units-per-m"),
    ],
)
def test_an_invalid_file_is_reported_by_name(viewpoint_directory, name, corrupt_file, message):
    corrupt_file(viewpoint_directory / name)
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        read_capture(viewpoint_directory.parent)


@pytest.mark.parametrize(("name", "viewpoint_count"), [("bedroom-equirect", 3), ("house", 18)])
def test_the_real_captures_pass_the_depth_unit_check(samples, name, viewpoint_count):
    for node in range(viewpoint_count):
        assert read_capture(samples / name, node)[0].range_m.isfinite().any()


def test_the_equirectangular_bedroom_matches_its_cube_faces(samples):
    actual, positions_m = read_capture(samples / "bedroom-equirect", 2)
    expected = read_sample_panorama(samples / "bedroom", 2)
    assert positions_m[2] - positions_m[1] == pytest.approx([0, -0.5, 0])
    assert (actual.sample_colours(VIEWS) - expected.sample_colours(VIEWS)).abs().mean() < 0.01
    assert (actual.sample_depths_m(VIEWS) - expected.sample_depths_m(VIEWS)).abs().nanmedian() < 0.005
