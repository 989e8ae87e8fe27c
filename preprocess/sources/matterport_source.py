"""`--source matterport`: Matterport3D's raw download or the files prepared for MatterSim, unpacked or zipped."""

import os
import shlex
from collections.abc import Sequence
from typing import TYPE_CHECKING

from gsvln.preprocess.sources import layouts
from gsvln.preprocess.sources.base import PanoramaSource, PosedViewpoint
from gsvln.preprocess.sources.calibration import read_calibration
from gsvln.preprocess.sources.files import NO_DEPTH_HINT, FileEntry, ScanFiles, list_zip_entries

if TYPE_CHECKING:
    from gsvln.preprocess.panorama import Panorama


class MatterportSource(PanoramaSource):
    """Reads skyboxes and depth from Matterport3D's files. Raw files take precedence over prepared ones."""

    def list_files(self, scan: str) -> ScanFiles:
        """Index the scan's zips, its doubly nested directories (as `unzip` leaves them) and its flat directories."""
        scan_directory = self.data.scans.absolute() / scan
        entries: dict[str, FileEntry] = {}
        for download_type in layouts.DOWNLOAD_TYPES:
            # Later entries override earlier ones, so a file that the user unpacked or replaced hides the zip's.
            archive_path = scan_directory / f"{download_type}.zip"
            if archive_path.is_file():
                entries |= list_zip_entries(archive_path, download_type)
            for directory in (scan_directory / scan / download_type, scan_directory / download_type):
                if directory.is_dir():
                    entries |= {f"{download_type}/{file.name}": FileEntry(file.path) for file in os.scandir(directory)}
        return ScanFiles(scan, entries, self.get_error_hint)

    def list_colour_names(self, files: ScanFiles, viewpoint: str) -> list[str]:
        """Return the six raw skybox faces, or the prepared strip."""
        return layouts.select_colour_names(files, viewpoint)

    def list_depth_names(self, files: ScanFiles, viewpoint: str) -> list[str]:
        """Return the 18 raw depth frames and the scan's `.conf`, or the prepared strip."""
        return layouts.select_depth_names(files, viewpoint)

    def is_derived_file(self, name: str) -> bool:
        """Return whether `name` is a prepared strip."""
        return layouts.is_prepared(name)

    def read_colour(self, posed: PosedViewpoint) -> "Panorama":
        """Decode the skybox."""
        from gsvln.preprocess.sources.matterport import read_colour_only

        return read_colour_only(posed.files, posed.viewpoint, posed.world_from_camera)

    def read_rgbd(self, posed: PosedViewpoint, skip_corrupt_depth: bool = False) -> tuple["Panorama", list[str]]:
        """Decode the skybox, and stitch the raw depth frames or decode the prepared strip."""
        from gsvln.preprocess.sources.matterport import read_panorama

        return read_panorama(posed.files, posed.viewpoint, posed.world_from_camera, skip_corrupt_depth)

    @staticmethod
    def get_error_hint(name: str, is_missing: bool) -> str:
        """Return how to repair the file `name`, which is absent if `is_missing` and otherwise invalid."""
        download_type = name.partition("/")[0]
        hint = f"Download that scan's {download_type} again."
        is_depth_input = "depth" in name.lower() or download_type == layouts.CALIBRATION_TYPE
        return f"{hint} {NO_DEPTH_HINT}" if is_missing and is_depth_input else hint

    def _validate_file(self, posed: PosedViewpoint, name: str, is_depth: bool) -> None:
        if name == layouts.get_conf_name(posed.files.scan):
            read_calibration(posed.files, posed.viewpoint, posed.world_from_camera[:3, 3])
        else:
            super()._validate_file(posed, name, is_depth)

    def _get_missing_scans_hint(self, present_scans: Sequence[str]) -> str:
        alternative = "try `make demo`"
        if present_scans:
            alternative = f"select the other scans, as in `make maps SCANS={shlex.quote(','.join(present_scans))}`"
        return f"Download their {', '.join(layouts.DOWNLOAD_TYPES)} (see docs/data.md), or {alternative}."
