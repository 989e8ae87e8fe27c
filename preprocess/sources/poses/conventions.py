"""How the numbers in an equirectangular capture's pose and depth files are interpreted."""

from dataclasses import asdict, dataclass, fields
from functools import cache

import numpy as np
from jaxtyping import Float

from gsvln.preprocess.config import DepthKind, PoseForm
from gsvln.shared.files import compute_fingerprint

DIRECTIONS = {"R": (1, 0, 0), "L": (-1, 0, 0), "F": (0, 1, 0), "B": (0, -1, 0), "U": (0, 0, 1), "D": (0, 0, -1)}
PANORAMA_AXES = "RDF"


@dataclass(frozen=True)
class Convention:
    """A complete interpretation. The defaults are the documented one; `CaptureConfig` describes each field."""

    pose_form: PoseForm = "camera-to-world"
    camera_axes: str = "RUB"
    world_axes: str = "RUB"
    position_axes: str | None = None
    position_units_per_m: float = 1
    depth_kind: DepthKind = "range"
    depth_units_per_m: float | None = None
    """An inferred unit. None means `MapConfig.depth_units_per_m`, or else the default of the file type."""

    def get_overrides(self) -> dict[str, str | float]:
        """Return the fields that differ from the documented convention."""
        values = {spec.name: getattr(self, spec.name) for spec in fields(self)}
        return {name: value for name, value in values.items() if value != getattr(Convention, name)}

    def format_flags(self, exhaustive: bool = False) -> str:
        """Return the flags that state this convention: its overrides or, if `exhaustive`, every value."""
        values = self.get_overrides()
        if exhaustive:
            values = asdict(self) | {"position_axes": self.position_axes or self.world_axes}
        flags = []
        for name, value in values.items():
            if value is None:
                continue
            prefix = "--" if name == "depth_units_per_m" else "--capture."
            text = value if isinstance(value, str) else f"{value:g}"
            flags.append(f"{prefix}{name.replace('_', '-')} {text}")
        return " ".join(flags)


@dataclass(frozen=True)
class RawPoses:
    """The contents of one building's rot.txt and tran.txt files."""

    viewpoints: tuple[str, ...]
    rotations: Float[np.ndarray, "viewpoint 3 3"]
    translations: Float[np.ndarray, "viewpoint 3"]

    @property
    def fingerprint(self) -> str:
        return compute_fingerprint([self.viewpoints, self.rotations.tolist(), self.translations.tolist()])

    def select(self, indices: list[int]) -> "RawPoses":
        """Return the poses of the viewpoints at `indices`."""
        viewpoints = tuple(self.viewpoints[index] for index in indices)
        return RawPoses(viewpoints, self.rotations[indices], self.translations[indices])

    def convert(self, convention: Convention) -> Float[np.ndarray, "viewpoint 4 4"]:
        """Return world-from-camera matrices in metres, with z up and a camera whose y is down and z forward."""
        rotations = self.rotations if convention.pose_form == "camera-to-world" else self.rotations.mT
        positions = self.translations[..., None]
        if convention.pose_form == "world-to-camera":
            positions = -rotations @ positions
        world_axes = parse_axes(convention.world_axes)
        if convention.position_axes:
            positions = world_axes.T @ parse_axes(convention.position_axes) @ positions
        rotations = rotations @ parse_axes(convention.camera_axes).T @ parse_axes(PANORAMA_AXES)
        world_from_camera = np.tile(np.eye(4), (len(rotations), 1, 1))
        positions_m = positions / convention.position_units_per_m
        world_from_camera[:, :3] = world_axes @ np.concatenate([rotations, positions_m], -1)
        return world_from_camera


@cache
def parse_axes(code: str) -> Float[np.ndarray, "3 3"]:
    """Return the matrix whose columns are the x, y and z axes named by `code`, in a right-forward-up frame."""
    return np.array([DIRECTIONS[letter] for letter in code], dtype=float).T


def is_right_handed(code: str) -> bool:
    """Return whether the axes named by `code` form a right-handed frame."""
    return bool(np.linalg.det(parse_axes(code)) > 0)


def compute_pixel_directions(height: int, width: int) -> Float[np.ndarray, "height width 3"]:
    """Return the unit ray through each pixel centre of an equirectangular image, with y down and z forward."""
    azimuths = ((np.arange(width, dtype=np.float32) + 0.5) / width - 0.5) * 2 * np.pi
    depressions = ((np.arange(height, dtype=np.float32)[:, None] + 0.5) / height - 0.5) * np.pi
    radii = np.cos(depressions)
    components = np.broadcast_arrays(radii * np.sin(azimuths), np.sin(depressions), radii * np.cos(azimuths))
    return np.stack(components, -1)


def compute_range_factors(directions: Float[np.ndarray, "*ray 3"], depth_kind: DepthKind) -> Float[np.ndarray, "*ray"]:
    """Return the factors that convert depth of `depth_kind` into range along the unit `directions`."""
    if depth_kind == "cube":
        return 1 / np.abs(directions).max(-1)
    if depth_kind == "horizontal":
        return 1 / np.hypot(directions[..., 0], directions[..., 2])
    return np.ones(directions.shape[:-1], directions.dtype)
