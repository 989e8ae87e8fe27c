"""`--source equirect`: posed equirectangular panoramas of a custom building."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from gsvln.preprocess.config import MapConfig
from gsvln.preprocess.sources import captures
from gsvln.preprocess.sources.base import PanoramaSource, PosedScan, PosedViewpoint
from gsvln.preprocess.sources.files import NO_DEPTH_HINT, FileEntry, ScanFiles
from gsvln.preprocess.sources.poses.conventions import Convention
from gsvln.preprocess.sources.poses.records import read_shard_record, resolve_capture
from gsvln.shared.data import DataDirectory
from gsvln.shared.errors import UserError
from gsvln.shared.store import Shard

if TYPE_CHECKING:
    from gsvln.preprocess.panorama import Panorama


class EquirectSource(PanoramaSource):
    """Reads `<viewpoint>/{rgb.png, depth.png, rot.txt, tran.txt}`, and infers each building's pose convention."""

    generates_graph = True
    has_annotations = False
    data: captures.Captures

    def __init__(self, data: DataDirectory, config: MapConfig = MapConfig()) -> None:  # noqa: B008 - frozen
        super().__init__(captures.Captures(**asdict(data)), config)

    def list_files(self, scan: str) -> ScanFiles:
        """Index the files in the building's viewpoint directories."""
        entries = {
            f"{directory.name}/{path.name}": FileEntry(str(path))
            for directory in captures.list_viewpoint_directories(self.data.scans / scan)
            for path in directory.glob("[!.]*")
        }
        return ScanFiles(scan, entries, self.get_error_hint)

    def list_colour_names(self, files: ScanFiles, viewpoint: str) -> list[str]:
        """Return the viewpoint's `rgb` images. Reading fails if there are several."""
        return captures.find_colour_names(files, viewpoint)

    def list_depth_names(self, files: ScanFiles, viewpoint: str) -> list[str]:
        """Return the viewpoint's `depth` images. Reading fails if there are several."""
        return captures.find_depth_names(files, viewpoint)

    def load_scan(self, scan: str, maps_directory: Path | None = None, save_record: bool = False) -> PosedScan:
        """Resolve the building's convention, and return its poses as a graph without edges."""
        files = self.list_files(scan)
        poses = self.data.read_poses(scan)
        record = resolve_capture(poses, files, self.config, maps_directory, save_record)
        return PosedScan(captures.build_edgeless_graph(scan, poses, record.convention), files, record)

    def read_colour(self, posed: PosedViewpoint) -> "Panorama":
        """Resample the colour image onto the cube faces."""
        from gsvln.preprocess.sources.equirect import read_equirect_colour

        return read_equirect_colour(posed.files, posed.viewpoint, posed.world_from_camera)

    def read_rgbd(self, posed: PosedViewpoint, skip_corrupt_depth: bool = False) -> tuple["Panorama", list[str]]:
        """Resample the colour and depth images onto the cube faces, in the building's depth format."""
        from gsvln.preprocess.sources.equirect import read_equirect

        return read_equirect(
            posed.files,
            posed.viewpoint,
            posed.world_from_camera,
            units_per_m=posed.convention.depth_units_per_m or self.config.depth_units_per_m,
            skip_corrupt_depth=skip_corrupt_depth,
            depth_kind=posed.convention.depth_kind,
        )

    def get_image_paths(self) -> dict[str, Path]:
        """Return the capture directory, which contains the poses too."""
        return {"data": self.data.connectivity}

    @staticmethod
    def get_error_hint(name: str, is_missing: bool) -> str:
        """Return how to repair the file `name`, which is absent if `is_missing` and otherwise invalid."""
        hint = "Export it again: docs/custom-buildings.md describes the format."
        return f"{hint} {NO_DEPTH_HINT}" if is_missing and "depth" in name.lower() else hint

    def _load_stored_scan(self, shard: Shard) -> PosedScan:
        poses = self.data.read_poses(shard.scan)
        record = read_shard_record(shard)
        if record and record.poses_fingerprint != poses.fingerprint:
            raise UserError(f"scan {shard.scan}: the pose files have changed since {shard.path} was built.")
        graph = captures.build_edgeless_graph(shard.scan, poses, record.convention if record else Convention())
        return PosedScan(graph, self.list_files(shard.scan), record)
