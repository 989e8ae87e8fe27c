"""The interface between the maps job and an on-disk layout of panoramas.

To support another layout, subclass `PanoramaSource`, add the class to `registry.SOURCES`, and add its name to
`config.Source`. Planning must not import PyTorch, so a source imports its decoders inside the methods that read pixels.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from jaxtyping import Float

from gsvln.preprocess.config import MapConfig
from gsvln.preprocess.sources.files import ScanFiles
from gsvln.preprocess.sources.images import validate_image
from gsvln.preprocess.sources.poses.conventions import Convention
from gsvln.preprocess.sources.poses.records import CaptureRecord
from gsvln.shared.data import DataDirectory
from gsvln.shared.errors import UserError, format_truncated_list
from gsvln.shared.graphs import Graph
from gsvln.shared.store import Shard

if TYPE_CHECKING:
    from gsvln.preprocess.panorama import Panorama


@dataclass(frozen=True)
class PosedViewpoint:
    """The inputs from which a source reads one panorama."""

    viewpoint: str
    world_from_camera: Float[np.ndarray, "4 4"]
    files: ScanFiles
    convention: Convention = field(default=Convention(), kw_only=True)
    """The scan's convention. `world_from_camera` is already converted, so only the depth format is read from it."""


@dataclass(frozen=True)
class PosedScan:
    """A scan's files, with the poses that its maps are built with."""

    graph: Graph
    files: ScanFiles
    capture: CaptureRecord | None = None
    """The result of the pose check, if the source runs one."""

    @property
    def convention(self) -> Convention:
        return self.capture.convention if self.capture else Convention()

    def get_viewpoint(self, node: int) -> PosedViewpoint:
        """Return the viewpoint at index `node` of the graph."""
        world_from_camera = self.graph.world_from_camera[node]
        return PosedViewpoint(self.graph.viewpoints[node], world_from_camera, self.files, convention=self.convention)

    def describe_convention(self) -> str | None:
        """Return a notice for the user if the poses are unconfirmed or not in the documented convention."""
        return self.capture.format_message(self.graph.scan, len(self.graph.viewpoints)) if self.capture else None


class PanoramaSource(ABC):
    """Lists, poses, validates and decodes the panoramas of one on-disk layout.

    The non-abstract methods assume a VLN data directory, with poses in its connectivity graphs.

    Args:
        data: The user's data directory.
        config: The map settings, which include the depth unit and any stated pose convention.
    """

    generates_graph: ClassVar[bool] = False
    """Whether the layout has no connectivity graph, so that the maps job generates one from depth."""
    has_annotations: ClassVar[bool] = True
    """Whether the data directory is expected to contain R2R, R4R or REVERIE annotations."""

    def __init__(self, data: DataDirectory, config: MapConfig = MapConfig()) -> None:  # noqa: B008 - frozen
        self.data = data
        self.config = config

    @abstractmethod
    def list_files(self, scan: str) -> ScanFiles:
        """Index the files of `scan` without reading them. The index is empty if the scan is absent."""

    @abstractmethod
    def list_colour_names(self, files: ScanFiles, viewpoint: str) -> list[str]:
        """Return the names of the viewpoint's colour images, including any required one that is missing."""

    @abstractmethod
    def list_depth_names(self, files: ScanFiles, viewpoint: str) -> list[str]:
        """Return the names of the viewpoint's depth and calibration files, including any that is missing."""

    @abstractmethod
    def read_colour(self, posed: PosedViewpoint) -> "Panorama":
        """Decode the colour of `posed`. The caller does not use the panorama's range."""

    @abstractmethod
    def read_rgbd(self, posed: PosedViewpoint, skip_corrupt_depth: bool = False) -> tuple["Panorama", list[str]]:
        """Decode the colour and depth of one viewpoint.

        Args:
            posed: The viewpoint.
            skip_corrupt_depth: Treat an undecodable depth image as unmeasured instead of raising `UserError`.

        Returns:
            The panorama, and the names of the skipped depth images.
        """

    def validate_dependencies(self) -> None:  # noqa: B027 - most sources have none
        """Raise `UserError` if software that this source requires is not installed."""

    def list_input_names(self, files: ScanFiles, viewpoint: str, with_depth: bool) -> list[str]:
        """Return the names of the viewpoint's colour files and, if `with_depth`, of its depth files."""
        depth_names = self.list_depth_names(files, viewpoint) if with_depth else []
        return self.list_colour_names(files, viewpoint) + depth_names

    def is_derived_file(self, name: str) -> bool:
        """Return whether `name` is computed from other input files, which users often delete afterwards."""
        return False

    def load_scan(self, scan: str, maps_directory: Path | None = None, save_record: bool = False) -> PosedScan:
        """Index the files of a scan and resolve its poses.

        Args:
            scan: The scan's id.
            maps_directory: Where an earlier pose check may be recorded.
            save_record: Whether to record a new pose check there.
        """
        files = self.list_files(scan)
        graph = self.data.graph(scan)
        graph.validate_rotations()
        return PosedScan(graph, files)

    def read_stored_colour(self, shard: Shard, viewpoint: str) -> tuple["Panorama", ScanFiles]:
        """Decode the colour of a viewpoint in `shard`, and return it with the files, which now have their hashes."""
        scan = self._load_stored_scan(shard)
        return self.read_colour(scan.get_viewpoint(scan.graph.node(viewpoint))), scan.files

    def find_input_problems(self, posed: PosedViewpoint) -> list[str]:
        """Return an error message for every missing or corrupt input of `posed`, without decoding a panorama."""
        depth_names = [] if self.config.no_depth else self.list_depth_names(posed.files, posed.viewpoint)
        problems = []
        for name in self.list_colour_names(posed.files, posed.viewpoint) + depth_names:
            try:
                self._validate_file(posed, name, is_depth=name in depth_names)
            except (UserError, OSError) as error:
                problems.append(str(error))
        return problems

    def describe_missing_scans(self, missing_scans: Sequence[str], present_scans: Sequence[str]) -> str:
        """Return one error message for all `missing_scans`, which have no files, unlike `present_scans`."""
        return (
            f"{self.data.scans} holds no images of {len(missing_scans)} scan(s): "
            f"{format_truncated_list(missing_scans)}. {self._get_missing_scans_hint(present_scans)}"
        )

    def get_image_paths(self) -> dict[str, Path]:
        """Return the `DataDirectory` arguments that locate this source's images and poses."""
        return {"connectivity_dir": self.data.connectivity, "scans_dir": self.data.scans}

    def _load_stored_scan(self, shard: Shard) -> PosedScan:
        """Return the scan with the poses that `shard` was built with, without running a pose check."""
        return self.load_scan(shard.scan)

    def _validate_file(self, posed: PosedViewpoint, name: str, is_depth: bool) -> None:
        validate_image(posed.files, name, is_depth)

    def _get_missing_scans_hint(self, present_scans: Sequence[str]) -> str:
        return "See docs/data.md for the layout."
