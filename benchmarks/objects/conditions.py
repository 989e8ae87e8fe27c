"""Writes a subset of the sample house as a capture of its own: clean, or with the errors of a real scan."""

import shutil
from pathlib import Path
from typing import Literal

import numpy as np
from PIL import Image
from scipy.spatial.transform import Rotation

from benchmarks.objects.sample_house import ANNOTATIONS_NAME, SCAN, SampleHouse, compute_equirect_rays
from gsvln.preprocess.config import CAPTURE_UNITS_PER_M

Condition = Literal["clean", "degraded"]

DEPTH_STEP_M = 0.064  # 16-bit Matterport3D depth that was reduced to 8 bits
POSITION_STD_M = 0.05  # per axis
ROTATION_STD_DEGREES = 0.5  # per axis


def write_capture(house: SampleHouse, nodes: list[int], is_degraded: bool, output_directory: Path) -> SampleHouse:
    """Copy the viewpoints `nodes` of `house` into `output_directory`, and degrade them if `is_degraded`."""
    for node in nodes:
        viewpoint = house.graph.viewpoints[node]
        directory = output_directory / SCAN / viewpoint
        shutil.copytree(house.samples_directory / SCAN / viewpoint, directory, dirs_exist_ok=True)
        if is_degraded:
            _perturb_pose(directory, np.random.default_rng(node))
            _degrade_depth(directory / "depth.png")
    shutil.copy(house.samples_directory / ANNOTATIONS_NAME, output_directory)
    return SampleHouse(output_directory)


def _perturb_pose(directory: Path, rng: np.random.Generator) -> None:
    noise = Rotation.from_rotvec(rng.normal(0, ROTATION_STD_DEGREES, 3), degrees=True).as_matrix()
    np.savetxt(directory / "rot.txt", noise @ np.loadtxt(directory / "rot.txt"))
    np.savetxt(directory / "tran.txt", np.loadtxt(directory / "tran.txt") + rng.normal(0, POSITION_STD_M, 3))


def _degrade_depth(path: Path) -> None:
    """Quantize the planar depth of the cube faces, and remove it from the top and bottom faces."""
    range_m = np.asarray(Image.open(path)) / CAPTURE_UNITS_PER_M
    rays = compute_equirect_rays(len(range_m))  # (height, width, 3)
    depth_per_range = np.abs(rays).max(-1)
    depth_m = range_m * depth_per_range
    range_m = (depth_m / DEPTH_STEP_M).round() * DEPTH_STEP_M / depth_per_range
    range_m[np.abs(rays).argmax(-1) == 1] = 0
    Image.fromarray((range_m * CAPTURE_UNITS_PER_M).round().astype(np.uint16)).save(path)
