"""Renders the six cube faces of a panorama with MatterSim."""

from typing import Any

import numpy as np
import torch
from jaxtyping import UInt8, UInt16

from gsvln.preprocess.cameras import make_cube_cameras
from gsvln.preprocess.panorama import FACE_SIZE, Panorama
from gsvln.preprocess.sources.files import ScanFiles
from gsvln.preprocess.sources.images import DEPTH_UNITS_PER_M, validate_not_black
from gsvln.shared import geometry
from gsvln.shared.data import DataDirectory
from gsvln.shared.mattersim import create_simulator, initialize_simulator

WORLD_FROM_CUBE = geometry.compute_view_rotation(0.0, 0.0)
MAX_ELEVATION = np.pi / 2 - 1e-5  # MatterSim rejects a limit of exactly 90°.

BgrFaces = UInt8[np.ndarray, "6 size size 3"]
DepthFaces = UInt16[np.ndarray, "6 size size 1"]


def create_cube_renderer(data: DataDirectory) -> Any:
    """Return a `MatterSim.Simulator` that renders square 90° RGB-D views of the scans in `data`."""
    simulator = create_simulator()
    simulator.setCameraResolution(FACE_SIZE, FACE_SIZE)
    simulator.setCameraVFOV(np.pi / 2)
    simulator.setElevationLimits(-MAX_ELEVATION, MAX_ELEVATION)
    simulator.setDepthEnabled(True)
    simulator.setCacheSize(2)
    initialize_simulator(simulator, data)
    return simulator


def render_cube_faces(simulator: Any, scan: str, viewpoint: str) -> tuple[BgrFaces, DepthFaces]:
    """Render the colour and planar depth at `viewpoint` of `scan`, on the thread that created `simulator`."""
    colours = []
    depths = []
    for right, _, forward in (WORLD_FROM_CUBE @ geometry.CAMERA_FROM_FACE).mT:
        heading = geometry.compute_heading(right) - np.pi / 2  # `forward` has no heading on the top and bottom faces.
        elevation = geometry.compute_elevation(forward)
        simulator.newEpisode([scan], [viewpoint], [heading], [elevation])
        [state] = simulator.getState()
        colours.append(np.array(state.rgb))
        depths.append(np.array(state.depth))
    return np.stack(colours), np.stack(depths)


def convert_rendering(files: ScanFiles, colour_name: str, bgr: BgrFaces, depth: DepthFaces) -> Panorama:
    """Convert `bgr` and `depth` from `render_cube_faces` to a panorama. An error names `colour_name` in `files`."""
    validate_not_black(files, f"MatterSim's rendering of {colour_name}", bgr)
    ray_lengths = make_cube_cameras(WORLD_FROM_CUBE, FACE_SIZE, torch.device("cpu")).compute_rays().norm(dim=-1)
    range_m = torch.from_numpy(depth[..., 0] / np.float32(DEPTH_UNITS_PER_M)) * ray_lengths
    return Panorama(torch.from_numpy(bgr).flip(-1), range_m.where(range_m > 0, torch.nan), WORLD_FROM_CUBE)
