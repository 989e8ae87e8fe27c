"""A capture's convention is inferred from its depth, or the capture is refused with the cause."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from gsvln.preprocess.config import CaptureConfig
from gsvln.preprocess.sources.files import ScanFiles
from gsvln.preprocess.sources.poses import search
from gsvln.preprocess.sources.poses.check import PoseCheck
from gsvln.preprocess.sources.poses.conventions import Convention, RawPoses
from gsvln.preprocess.sources.poses.reprojection import DepthLoader
from gsvln.shared.errors import UserError
from gsvln.shared.files import compute_fingerprint
from tests.helpers.capture_scenes import POSITIONS_M, RAYS, ROOM, ROTATIONS, load_inputs, render_ranges_m, write_capture

FLIP_YZ = np.diag([1.0, -1, -1])
FLIP_Z = np.diag([1.0, 1, -1])
Z_UP = np.array([[1, 0, 0], [0, 0, -1], [0, 1, 0]])
OPENGL_FROM_ROS = np.array([[0, -1, 0], [0, 0, 1], [-1, 0, 0]])
RANGES_M = render_ranges_m()
RANGES_MM = 1000 * RANGES_M
EXTRINSIC_ROTATIONS = (ROTATIONS @ FLIP_YZ).mT


def resolve_convention(directory, has_depth=True, units_per_m=None, **stated):
    poses, files, _ = load_inputs(directory)
    loader = DepthLoader(files if has_depth else files.select_files([]), units_per_m)
    return PoseCheck(poses, loader, CaptureConfig(**stated)).resolve_convention()[0]


def add_pose_noise(rotations, positions_m, rng):
    errors = Rotation.from_rotvec(rng.normal(0, 0.5, positions_m.shape), degrees=True).as_matrix()
    return errors @ rotations, positions_m + rng.normal(0, 0.05, positions_m.shape)


def test_the_documented_convention_keeps_the_pose_hashes_of_released_shards():
    rotations = np.concatenate([ROTATIONS, Rotation.create_group("O").as_matrix().round()])
    positions_m = np.resize([[0.0, -0.0, 1], [-0.0, -0.0, -0.0], [-1, -2, 0], [5e6, 0.1, -3]], (len(rotations), 3))
    converted = RawPoses((), rotations, positions_m).convert(Convention())
    for rotation, position_m, pose in zip(rotations, positions_m, converted, strict=True):
        released = Z_UP @ np.column_stack([rotation * [1, -1, -1], position_m])
        assert compute_fingerprint(pose[:3].tolist()) == compute_fingerprint(released.tolist())


@pytest.mark.parametrize(
    ("rotations", "translations"),
    [
        pytest.param(ROTATIONS, POSITIONS_M, id="documented"),
        pytest.param(ROTATIONS @ FLIP_YZ, POSITIONS_M, id="opencv"),
        pytest.param(Z_UP @ ROTATIONS, POSITIONS_M @ Z_UP.T, id="z-up"),
        pytest.param(FLIP_YZ @ ROTATIONS, POSITIONS_M @ FLIP_YZ, id="y-down"),
        pytest.param(FLIP_YZ @ ROTATIONS @ FLIP_YZ, POSITIONS_M @ FLIP_YZ, id="opencv-y-down"),
        pytest.param(Z_UP @ ROTATIONS @ OPENGL_FROM_ROS, POSITIONS_M @ Z_UP.T, id="ros"),
        pytest.param(ROTATIONS.mT, POSITIONS_M, id="transposed"),
        pytest.param(EXTRINSIC_ROTATIONS, -(EXTRINSIC_ROTATIONS @ POSITIONS_M[..., None])[..., 0], id="extrinsics"),
        pytest.param(ROTATIONS, POSITIONS_M @ Z_UP.T, id="z-up-positions"),
        pytest.param(ROTATIONS, 100 * POSITIONS_M, id="centimetres"),
        pytest.param(Z_UP @ ROTATIONS @ FLIP_YZ, 1000 * POSITIONS_M @ Z_UP.T, id="opencv-z-up-millimetres"),
        pytest.param(FLIP_Z @ ROTATIONS @ FLIP_Z, POSITIONS_M @ FLIP_Z, id="unity"),
    ],
)
def test_a_usual_convention_gives_the_true_poses(tmp_path, rotations, translations):
    convention = resolve_convention(write_capture(tmp_path, rotations, translations))
    poses = load_inputs(tmp_path)[0].convert(convention)
    expected = RawPoses((), ROTATIONS, POSITIONS_M).convert(Convention())
    np.testing.assert_allclose(poses[:, 2, :3], expected[:, 2, :3], atol=1e-9)
    np.testing.assert_allclose(np.linalg.solve(poses[0], poses), np.linalg.solve(expected[0], expected), atol=1e-9)


@pytest.mark.parametrize(
    ("depths", "expected"),
    [
        *((units * RANGES_M, Convention(depth_units_per_m=units)) for units in (256, 512, 4000, 5000)),
        (RANGES_MM * np.abs(RAYS).max(-1), Convention(depth_kind="cube")),
        (RANGES_MM * np.hypot(RAYS[..., 0], RAYS[..., 2]), Convention(depth_kind="horizontal")),
    ],
)
def test_a_usual_depth_format_is_inferred(tmp_path, depths, expected):
    assert resolve_convention(write_capture(tmp_path, depths=depths)) == expected


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("units", [1000, 4000])
def test_sensor_errors_holes_and_mirrors_are_accepted(tmp_path, seed, units):
    rng = np.random.default_rng(seed)
    ranges_m = RANGES_M + rng.choice([-0.05, 0.05], (5, 1, 1)) + rng.normal(0, 0.03, RANGES_M.shape)
    for range_m in ranges_m:
        mirror_column, hole_column = rng.integers(0, 226, 2)
        range_m[40:80, mirror_column : mirror_column + 30] *= 2
        range_m[30:90, hole_column : hole_column + 30] = 0
        range_m[:20] = 0
        range_m[rng.random(range_m.shape) < 0.1] = 0
    write_capture(tmp_path, *add_pose_noise(ROTATIONS, POSITIONS_M, rng), units * ranges_m)
    assert resolve_convention(tmp_path) == Convention(depth_units_per_m=None if units == 1000 else units)


@pytest.mark.parametrize("pitch_deg", [15, 40])
def test_tilted_cameras_with_correct_poses_are_accepted(tmp_path, pitch_deg):
    rotations = ROTATIONS @ Rotation.from_euler("x", pitch_deg, degrees=True).as_matrix()
    assert (
        resolve_convention(write_capture(tmp_path, rotations, depths=1000 * render_ranges_m(rotations))) == Convention()
    )


def test_a_world_that_is_not_aligned_with_gravity_is_refused(tmp_path):
    tilt = Rotation.from_euler("x", 15, degrees=True).as_matrix()
    with pytest.raises(UserError, match=r"tilts them by 15°"):
        resolve_convention(write_capture(tmp_path, tilt @ ROTATIONS, POSITIONS_M @ tilt.T))


@pytest.mark.parametrize(
    ("rotation", "offset_m"),
    [(np.eye(3), [0.8, 0, 0.5]), (np.eye(3), [0, 0.7, 0]), (np.eye(3), [900, 0, 0]), (Z_UP, 0), (ROTATIONS[3], 0)],
)
def test_one_bad_pose_is_named(tmp_path, rotation, offset_m):
    rotations = ROTATIONS.copy()
    rotations[2] = rotations[2] @ rotation
    positions_m = POSITIONS_M.copy()
    positions_m[2] += offset_m
    with pytest.raises(UserError, match=r"the pose of v2 (disagrees|is over|is sideways)"):
        resolve_convention(write_capture(tmp_path, rotations, positions_m))
    assert resolve_convention(tmp_path, skip_check=True) == Convention()


def test_poses_of_other_images_are_refused(tmp_path):
    with pytest.raises(UserError, match=r"no usual convention fits"):
        resolve_convention(write_capture(tmp_path, ROTATIONS[[1, 2, 3, 4, 0]], POSITIONS_M[[3, 0, 4, 1, 2]]))


def test_an_unusual_scale_is_refused_until_it_is_stated(tmp_path):
    with pytest.raises(UserError, match=r"--capture.position-units-per-m \(about 3\.[23]"):
        resolve_convention(write_capture(tmp_path, translations=POSITIONS_M / 0.3048))
    assert resolve_convention(tmp_path, position_units_per_m=3.28) == Convention(position_units_per_m=3.28)


def test_a_stated_unit_that_contradicts_the_poses_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"--depth-units-per-m \(about 5[012]\d"):
        resolve_convention(write_capture(tmp_path, depths=512 * RANGES_M), units_per_m=1000)


def test_a_common_scale_of_positions_and_depth_is_refused_by_its_heights(tmp_path):
    with pytest.raises(UserError, match=r"floor 4\.\d+ m below"):
        resolve_convention(write_capture(tmp_path, translations=3 * POSITIONS_M, depths=3 * RANGES_MM))
    assert resolve_convention(tmp_path, units_per_m=3000, position_units_per_m=3) == Convention(position_units_per_m=3)


def test_a_lone_viewpoint_is_made_upright_and_needs_a_usual_ceiling(tmp_path):
    write_capture(tmp_path, Z_UP @ ROTATIONS @ FLIP_YZ, POSITIONS_M[:1])
    assert load_inputs(tmp_path)[0].convert(resolve_convention(tmp_path))[0, 2, 1] == pytest.approx(-1)
    with pytest.raises(UserError, match=r"rooms 1\.6\d m high.*512"):
        resolve_convention(write_capture(tmp_path, translations=POSITIONS_M[:1], depths=600 * RANGES_M))


def test_viewpoints_in_separate_similar_rooms_are_accepted(tmp_path):
    positions_m = POSITIONS_M + np.arange(5)[:, None] * [7, 0, 0]
    assert resolve_convention(write_capture(tmp_path, translations=positions_m)) == Convention()


@pytest.mark.parametrize(
    ("rotations", "translations", "message", "stated"),
    [
        (ROTATIONS @ FLIP_YZ, POSITIONS_M, "not upright.*--capture.camera-axes RDF", {"camera_axes": "RDF"}),
        (Z_UP @ ROTATIONS, POSITIONS_M @ Z_UP.T, "not upright.*--capture.world-axes RFU", {"world_axes": "RFU"}),
        (ROTATIONS, 1000 * POSITIONS_M, "m apart", {"position_units_per_m": 1000}),
        (ROTATIONS, POSITIONS_M @ Z_UP.T, "vertical plane", {"position_axes": "RFU"}),
    ],
)
def test_without_depth_an_implausible_convention_must_be_stated(tmp_path, rotations, translations, message, stated):
    write_capture(tmp_path, rotations, translations)
    with pytest.raises(UserError, match=message):
        resolve_convention(tmp_path, has_depth=False)
    assert resolve_convention(tmp_path, has_depth=False, **stated) == Convention(**stated)


def test_an_ambiguous_capture_is_refused_with_its_candidates(tmp_path):
    """The room is symmetric under a half turn about the second viewpoint, so its yaw can be +90° or -90°."""
    rotations = Rotation.from_euler("y", [[0], [90]], degrees=True).as_matrix()
    positions_m = np.array([[1.5, 1.4, 1], [0, 1.4, 0]])
    ranges_m = render_ranges_m(rotations, positions_m, room=ROOM, furniture=[])
    with pytest.raises(UserError, match=r"several conventions.*transposed"):
        resolve_convention(write_capture(tmp_path, rotations, 100 * positions_m, 1000 * ranges_m))
    assert resolve_convention(tmp_path, pose_form="camera-to-world") == Convention(position_units_per_m=100)


def test_the_search_loads_a_bounded_sample_of_10_000_viewpoints():
    rng = np.random.default_rng(0)
    rotations = Rotation.from_euler("y", rng.uniform(0, 7, (10_000, 1))).as_matrix()
    poses = RawPoses(tuple(map(str, range(10_000))), rotations, rng.uniform(0, 200, (10_000, 3)))
    loader = DepthLoader(ScanFiles("large", {}), None)
    search.load_sample(poses, loader)
    assert 0 < loader.load_image.cache_info().misses <= 72


@pytest.mark.parametrize("name", ["house", "bedroom-equirect", "faults-0.4/control/room"])
def test_the_real_captures_pass_with_and_without_pose_noise(samples, name):
    poses, files, _ = load_inputs(samples / name)
    rotations, translations = add_pose_noise(poses.rotations, poses.translations, np.random.default_rng(0))
    for variant in (poses, replace(poses, rotations=rotations, translations=translations)):
        check = PoseCheck(variant, DepthLoader(files, None), CaptureConfig())
        assert check.resolve_convention() == (Convention(), True)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("pose-axes", Convention(camera_axes="RDF", world_axes="RFU")),
        ("pose-positions", Convention(position_axes="RFU")),
        ("depth-512", Convention(depth_units_per_m=512)),
    ],
)
def test_the_misread_samples_are_resolved(samples, name, expected):
    assert resolve_convention(samples / "faults-0.4" / name / "room") == expected
