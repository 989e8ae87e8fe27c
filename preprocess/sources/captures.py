"""The directory layout and pose files of equirectangular captures."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from jaxtyping import Float

from gsvln.preprocess.sources.files import ScanFiles
from gsvln.preprocess.sources.poses.conventions import Convention, RawPoses
from gsvln.shared.data import DataDirectory
from gsvln.shared.errors import UserError
from gsvln.shared.graphs import Graph, is_rotation

COLOUR_NAMES = ("rgb.png", "rgb.jpg", "rgb.jpeg")
DEPTH_NAMES = ("depth.png", "depth.exr", "depth.npy")
POSE_NAMES = ("rot.txt", "tran.txt")
MAX_VIEWPOINTS = 10_000


@dataclass(frozen=True)
class Captures(DataDirectory):
    """A data directory of captures, whose graphs have no edges.

    It is either one building, with a subdirectory per viewpoint, or has a subdirectory per building.
    """

    @cached_property
    def scans(self) -> Path:
        is_single_building = bool(list_viewpoint_directories(self.connectivity))
        return self.connectivity.parent if is_single_building else self.connectivity

    @cached_property
    def connectivity(self) -> Path:
        return (self.scans_dir or self.data).resolve()

    @cached_property
    def scan_ids(self) -> list[str]:
        is_single_building = self.scans != self.connectivity
        directories = [self.connectivity] if is_single_building else sorted(self.scans.glob("[!.]*/"))
        scan_ids = [directory.name for directory in directories if list_viewpoint_directories(directory)]
        if not scan_ids:
            raise UserError(
                f"{self.connectivity} contains no <viewpoint>/rgb.png. See docs/custom-buildings.md for the layout."
            )
        return scan_ids

    def read_poses(self, scan: str) -> RawPoses:
        """Read the pose files of `scan` without interpreting their axes or units."""
        directories = list_viewpoint_directories(self.scans / scan)
        if len(directories) > MAX_VIEWPOINTS:
            raise UserError(f"{self.scans / scan} has more than the limit of {MAX_VIEWPOINTS:,} viewpoints. Split it.")
        viewpoints = tuple(directory.name for directory in directories)
        if len(directories) == 1 and not any((directories[0] / name).exists() for name in POSE_NAMES):
            return RawPoses(viewpoints, np.eye(3)[None], np.zeros((1, 3)))
        rotations = np.stack([_read_rotation(directory / "rot.txt") for directory in directories])
        translations = np.stack([_read_numbers(directory / "tran.txt", 3) for directory in directories])
        return RawPoses(viewpoints, rotations, translations)

    def _read_graph(self, scan: str) -> Graph:
        """Assume the documented convention. `EquirectSource.load_scan` resolves the actual one."""
        return build_edgeless_graph(scan, self.read_poses(scan), Convention())


def build_edgeless_graph(scan: str, poses: RawPoses, convention: Convention) -> Graph:
    """Return the viewpoints of `scan` with their `poses` read in `convention`."""
    viewpoint_count = len(poses.viewpoints)
    adjacent = np.zeros((viewpoint_count, viewpoint_count), bool)
    return Graph(scan, poses.viewpoints, poses.convert(convention), adjacent)


def list_viewpoint_directories(building_directory: Path) -> list[Path]:
    """Return the subdirectories with capture files, or `building_directory` itself if it has a single panorama."""
    directories = {path.parent for path in building_directory.glob("[!.]*/*") if _is_capture_file(path)}
    if directories:
        return sorted(directories, key=lambda directory: directory.name)
    return [building_directory] if any(map(_is_capture_file, building_directory.glob("*"))) else []


def find_colour_names(files: ScanFiles, viewpoint: str) -> list[str]:
    """Return the colour images of `viewpoint` in `files`, or the default name if there is none."""
    return _find_names(files, viewpoint, COLOUR_NAMES)


def find_depth_names(files: ScanFiles, viewpoint: str) -> list[str]:
    """Return the depth images of `viewpoint` in `files`, or the default name if there is none."""
    return _find_names(files, viewpoint, DEPTH_NAMES)


def _find_names(files: ScanFiles, viewpoint: str, accepted_names: tuple[str, ...]) -> list[str]:
    """Match file names case-insensitively."""
    names = files.names_by_directory.get(viewpoint, ())
    matches = [name for name in names if name.rpartition("/")[2].lower() in accepted_names]
    return sorted(matches) or [f"{viewpoint}/{accepted_names[0]}"]


def _is_capture_file(path: Path) -> bool:
    return path.stem.lower() == "rgb" or path.name.lower() in (*DEPTH_NAMES, *POSE_NAMES)


def _read_rotation(path: Path) -> Float[np.ndarray, "3 3"]:
    rotation = _read_numbers(path, 9).reshape(3, 3)
    if not is_rotation(rotation):
        raise UserError(f"{path} is not a rotation. Give the camera-to-world matrix, row by row.")
    return rotation


def _read_numbers(path: Path, expected_count: int) -> Float[np.ndarray, " number"]:
    try:
        numbers = np.array(path.read_text("utf-8-sig").replace(",", " ").split(), dtype=float)
        if len(numbers) != expected_count or not np.isfinite(numbers).all():
            raise ValueError(f"it has {np.isfinite(numbers).sum()}")
    except (OSError, ValueError) as error:
        raise UserError(
            f"{path} must contain {expected_count} numbers, in UTF-8 and with decimal points ({error})."
        ) from error
    return numbers
