"""Reads REVERIE's bounding boxes. The objects' names are ground truth for the task, so they are never read."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from gsvln.shared import geometry
from gsvln.shared.data import DataDirectory
from gsvln.shared.errors import UserError
from gsvln.shared.files import read_json
from gsvln.shared.geometry import VIEW_COUNT
from gsvln.shared.graphs import Graph

IMAGE_PX = np.array([geometry.VIEW_WIDTH, geometry.VIEW_HEIGHT])


@dataclass(frozen=True)
class Box:
    """The bounding box of one object in one of the 36 views, in pixels of a 640×480 image."""

    object_id: int
    view: int
    x: float
    y: float
    width: float
    height: float

    def __post_init__(self) -> None:
        if self.view not in range(VIEW_COUNT) or not math.isfinite(self.x + self.y + self.width + self.height):
            raise ValueError(f"object {self.object_id} has a view outside 0 to 35, or a box that is not four numbers")


def select_largest_boxes(
    boxes: Sequence[Box],
) -> tuple[Int[np.ndarray, " object"], Float[np.ndarray, "object 3"], Float[np.ndarray, "object 2"]]:
    """Select the box of the largest angular area per object, since that box is the least cropped.

    Returns:
        In order of object id: the index into `boxes`, the world direction, and the width and height in radians.
    """
    ids = np.array([box.object_id for box in boxes], dtype=np.int64)
    views = np.array([box.view for box in boxes], dtype=np.int64)
    corners = np.array([[box.x, box.y, box.x + box.width, box.y + box.height] for box in boxes]).reshape(-1, 2, 2)
    angles = np.arctan((corners - IMAGE_PX / 2) / geometry.VIEW_FOCAL_PX)  # (box, corner, xy)
    sizes = angles[:, 1] - angles[:, 0]
    order = np.lexsort([-sizes.prod(1), ids])
    indices = order[np.unique(ids[order], return_index=True)[1]]
    view_rays = np.column_stack([np.tan(angles[indices].mean(1)), np.ones(len(indices))])
    world_from_views = geometry.WORLD_FROM_VIEWS[views[indices]]  # (object, 3, 3)
    directions = np.einsum("oij,oj->oi", world_from_views, geometry.normalize_vectors(view_rays))
    return indices, directions, sizes[indices]


class BoxAnnotations:
    """Reads REVERIE's boxes from `BBox/<scan>_<viewpoint>.json`, or from one merged `BBoxes.json`."""

    def __init__(self, data: DataDirectory) -> None:
        self.directory = data.annotations("REVERIE")
        self._box_directory = self.directory / "BBox"
        self._merged_path = self.directory / "BBoxes.json"

    @property
    def is_present(self) -> bool:
        """Whether the data directory contains boxes in either layout."""
        return self._box_directory.is_dir() or self._merged_path.is_file()

    def validate_present(self) -> None:
        """Raise `UserError` unless the data directory contains boxes."""
        if not self.is_present:
            raise UserError(
                f"{self.directory} has neither BBox/ nor BBoxes.json. Download REVERIE's boxes: see docs/data.md."
            )

    def covers_scan(self, graph: Graph) -> bool:
        """Return whether any viewpoint of `graph` has a file or an entry. A custom building has none."""
        return self.covers_any(graph.scan, graph.viewpoints)

    def covers_any(self, scan: str, viewpoints: Iterable[str]) -> bool:
        """Return whether any of the `viewpoints` of `scan` has a file or an entry."""
        if self._box_directory.is_dir():
            return any(self._get_viewpoint_path(scan, viewpoint).exists() for viewpoint in viewpoints)
        return self.is_present and any(f"{scan}_{viewpoint}" in self._merged_entries for viewpoint in viewpoints)

    def read_boxes(self, scan: str, viewpoint: str) -> list[Box]:
        """Read all boxes of the objects that are visible from `viewpoint` of `scan`."""
        is_merged = not self._box_directory.is_dir()
        path = self._merged_path if is_merged else self._get_viewpoint_path(scan, viewpoint)
        try:
            objects = self._get_merged_entry(scan, viewpoint) if is_merged else read_json(path)[viewpoint]
            return [
                Box(int(object_id), int(view), *map(float, xywh))
                for object_id, annotation in sorted(objects.items())
                for view, xywh in zip(annotation["visible_pos"], annotation["bbox2d"], strict=True)
            ]
        except FileNotFoundError as error:
            raise UserError(
                f"{path} is missing. REVERIE has a file for every viewpoint, even one without objects: "
                "`gsvln download --parts reverie` fetches the missing files."
            ) from error
        except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
            raise UserError(f"{path} does not contain REVERIE's boxes ({error!r}). Download it again.") from error

    def _get_viewpoint_path(self, scan: str, viewpoint: str) -> Path:
        return self._box_directory / f"{scan}_{viewpoint}.json"

    def _get_merged_entry(self, scan: str, viewpoint: str) -> dict[str, Any]:
        key = f"{scan}_{viewpoint}"
        if key not in self._merged_entries and self._has_empty_entries:
            raise UserError(f"{self._merged_path} has no entry {key}. Download it again.")
        return self._merged_entries.get(key, {})

    @cached_property
    def _merged_entries(self) -> dict[str, Any]:
        entries = read_json(self._merged_path)
        if not isinstance(entries, dict):
            raise UserError(f"{self._merged_path} does not contain REVERIE's boxes. Download it again.")
        return entries

    @cached_property
    def _has_empty_entries(self) -> bool:
        """Whether the merged file lists viewpoints without objects. If not, a missing key means no objects."""
        return not all(self._merged_entries.values())
