"""Equirectangular captures of box-shaped scenes, written in any convention."""

import numpy as np
from PIL import Image
from scipy.spatial.transform import Rotation

from gsvln.preprocess.config import MapConfig
from gsvln.preprocess.sources.equirect_source import EquirectSource
from gsvln.shared.data import DataDirectory

# The world has y up and the cameras look along -z, as docs/custom-buildings.md describes.
ROOM = np.array([[-3, 0, -2.5], [3, 2.7, 2.5]])
FURNITURE = np.array([[[2.2, 0, 0.5], [3, 2, 2.5]], [[-3, 0, -2.5], [-1.5, 0.9, -1.6]]])
POSITIONS_M = np.array([[-1.5, 1.4, 1], [0, 1.55, -0.3], [1.6, 1.4, -1.1], [0.5, 1.2, 1.5], [-1.6, 1.4, -0.7]])
ROTATIONS = Rotation.from_euler("y", [[-20], [-110], [110], [45], [170]], degrees=True).as_matrix()

AZIMUTHS, ELEVATIONS = np.meshgrid((np.arange(256) - 127.5) * np.pi / 128, (63.5 - np.arange(128)) * np.pi / 128)
RAYS = np.stack(
    [np.cos(ELEVATIONS) * np.sin(AZIMUTHS), np.sin(ELEVATIONS), -np.cos(ELEVATIONS) * np.cos(AZIMUTHS)], axis=-1
)


def render_range_m(rotation, position_m, room=ROOM, furniture=FURNITURE):
    rays = RAYS @ rotation.T
    range_m = ((room[:, None, None] - position_m) / rays).max(0).min(-1)
    for box in furniture:
        distances_m = (box[:, None, None] - position_m) / rays
        entry_m = distances_m.min(0).max(-1)
        is_hit = (entry_m > 0) & (entry_m < distances_m.max(0).min(-1))
        range_m = np.where(is_hit, np.minimum(entry_m, range_m), range_m)
    return range_m


def render_ranges_m(rotations=ROTATIONS, positions_m=POSITIONS_M, **scene):
    return np.stack([render_range_m(*pose, **scene) for pose in zip(rotations, positions_m, strict=True)])


def write_capture(directory, rotations=ROTATIONS, translations=POSITIONS_M, depths=None):
    """Write one viewpoint for each translation. `depths` defaults to the room's range in millimetres."""
    depths = 1000 * render_ranges_m() if depths is None else depths
    colour = np.dstack([127 + 120 * np.sin(3 * AZIMUTHS), 127 + 120 * np.sin(ELEVATIONS), 90 + 0 * AZIMUTHS])
    for index, translation in enumerate(translations):
        viewpoint_directory = directory / f"v{index}"
        viewpoint_directory.mkdir(parents=True, exist_ok=True)
        np.savetxt(viewpoint_directory / "rot.txt", rotations[index])
        np.savetxt(viewpoint_directory / "tran.txt", translation)
        Image.fromarray(depths[index].round().astype(np.uint16)).save(viewpoint_directory / "depth.png")
        Image.fromarray(colour.astype(np.uint8)).save(viewpoint_directory / "rgb.png")
    return directory


def write_marked_viewpoint(directory):
    """Write a viewpoint rotated 90° to the left, with a floor and unmeasured depth at the zenith.

    It has a red marker 1.5 m ahead, and a green one 3 m to the right.
    """
    directory.mkdir(parents=True)
    colour = np.full((128, 256, 3), 90, np.uint8)
    colour[54:74, 118:138] = (255, 0, 0)
    colour[54:74, 182:202] = (0, 255, 0)
    range_mm = np.full((128, 256), 3000, np.uint16)
    range_mm[54:74, 118:138] = 1500
    range_mm[:10] = 0
    range_mm[90:] = 1500
    Image.fromarray(colour).save(directory / "rgb.png")
    Image.fromarray(range_mm).save(directory / "depth.png")
    (directory / "rot.txt").write_text("0, 0, 1\n0, 1, 0\n-1, 0, 0\n", "utf-8-sig", newline="\r\n")
    (directory / "tran.txt").write_text("1 2 3")
    return directory


def load_inputs(directory, **settings):
    """Return the first three arguments of `resolve_capture`."""
    source = EquirectSource(DataDirectory(directory), MapConfig(source="equirect", **settings))
    [scan] = source.data.scan_ids
    return source.data.read_poses(scan), source.list_files(scan), source.config
