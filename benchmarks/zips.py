"""Compares decoding a viewpoint from directories and from zips with as many members as the largest scan's."""

import shutil
import tempfile
import zipfile
from pathlib import Path
from statistics import median

import tyro

from benchmarks.timing import Stopwatch, format_markdown_table
from gsvln.preprocess.sources.layouts import DOWNLOAD_TYPES
from gsvln.preprocess.sources.matterport import read_panorama
from gsvln.preprocess.sources.matterport_source import MatterportSource
from gsvln.shared.data import DataDirectory
from tests.helpers.samples import read_sample_graph

LARGEST_SCAN_VIEWPOINT_COUNT = 348
PADDING_VIEWPOINTS = [f"{index:032d}" for index in range(LARGEST_SCAN_VIEWPOINT_COUNT - 1)]
LAYOUTS = ("Directories", "Zips")


def main(data: Path, repeats: int = 15) -> None:
    """Print the median decoding time of both layouts.

    Args:
        data: Data directory with one viewpoint as downloaded.
        repeats: The number of timed repeats, after one warm-up.
    """
    graph = read_sample_graph(data)
    [viewpoint] = graph.viewpoints
    layout_seconds: dict[str, list[float]] = {layout: [] for layout in LAYOUTS}
    with tempfile.TemporaryDirectory() as directory:
        unpacked_directory, zip_directory = (Path(directory, layout, graph.scan) for layout in LAYOUTS)
        _copy_padded_scan(data / "scans" / graph.scan, unpacked_directory, viewpoint)
        _write_padded_zips(unpacked_directory, zip_directory, viewpoint)
        layout_files = {
            layout: MatterportSource(DataDirectory(scans_dir=Path(directory, layout))).list_files(graph.scan)
            for layout in LAYOUTS
        }
        for _ in range(1 + repeats):
            for layout, files in layout_files.items():
                stopwatch = Stopwatch()
                with stopwatch.time_stage("decode"):
                    read_panorama(files, viewpoint, graph.world_from_camera[0])
                layout_seconds[layout].append(stopwatch.total_seconds)
    results = {layout: median(seconds[1:]) for layout, seconds in layout_seconds.items()}
    results["Ratio"] = results["Zips"] / results["Directories"]
    print(format_markdown_table({"Seconds": results}))


def _copy_padded_scan(scan_directory: Path, output_directory: Path, viewpoint: str) -> None:
    """Copy the scan, and add the padding viewpoints to its camera file."""
    shutil.copytree(scan_directory, output_directory, copy_function=shutil.copyfile)
    [camera_path] = output_directory.glob("*/*.conf")
    cameras = camera_path.read_text()
    camera_path.write_text("\n".join(cameras.replace(viewpoint, name) for name in (viewpoint, *PADDING_VIEWPOINTS)))


def _write_padded_zips(scan_directory: Path, output_directory: Path, viewpoint: str) -> None:
    """Zip the scan as Matterport3D is distributed, with empty members for the padding viewpoints."""
    output_directory.mkdir(parents=True)
    for download_type in DOWNLOAD_TYPES:
        with zipfile.ZipFile(output_directory / f"{download_type}.zip", "w", zipfile.ZIP_DEFLATED) as archive:
            for path in (scan_directory / download_type).iterdir():
                member_name = f"{scan_directory.name}/{download_type}/{path.name}"
                archive.write(path, member_name)
                if viewpoint in member_name:
                    for padding_viewpoint in PADDING_VIEWPOINTS:
                        archive.writestr(member_name.replace(viewpoint, padding_viewpoint), b"")


if __name__ == "__main__":
    tyro.cli(main)
