"""Times `gsvln maps` from start to exit on many copies of one viewpoint, and samples its memory."""

import json
import subprocess
import sys
import time
from contextlib import suppress
from itertools import batched
from pathlib import Path

import psutil
import tyro

from gsvln.shared.data import GRAPH_SUFFIX, DataDirectory
from gsvln.shared.files import read_json, write_json

VIEWPOINTS_PER_SCAN = 50
MEMORY_WINDOW_SECONDS = 240


def main(data: Path, out: Path, viewpoints: int = 200, preset: str = "fast") -> None:
    """Run the maps job, and print its duration and peak memory.

    Args:
        data: Data directory with one viewpoint as downloaded.
        out: Output directory, which must not exist.
        viewpoints: The number of copies.
        preset: The map preset.
    """
    out.mkdir(parents=True)
    _replicate_viewpoint(DataDirectory(data), out / "data", viewpoints)
    flags = [f"--data={out / 'data'}", f"--out={out / 'maps'}", f"--preset={preset}"]
    peak_bytes: dict[int, tuple[int, int]] = {}  # by window: the largest process, and all processes at that moment
    start_time = time.perf_counter()
    with psutil.Popen([sys.executable, "-m", "gsvln", "maps", *flags], stdout=subprocess.DEVNULL) as job:
        while job.poll() is None:
            with suppress(psutil.Error):  # A process can exit between being listed and being measured.
                rss_bytes = [process.memory_info().rss for process in (job, *job.children(recursive=True))]
                window = int(time.perf_counter() - start_time) // MEMORY_WINDOW_SECONDS
                peak_bytes[window] = max(peak_bytes.get(window, (0, 0)), (max(rss_bytes), sum(rss_bytes)))
            time.sleep(1)
    seconds = time.perf_counter() - start_time
    peak_gb = [[round(byte_count / 1e9, 2) for byte_count in peak] for peak in peak_bytes.values()]
    print(json.dumps({"status": job.returncode, "seconds": seconds, "seconds_per_viewpoint": seconds / viewpoints}))
    print(f"Peak GB of the largest process and of all processes, per {MEMORY_WINDOW_SECONDS} s: {peak_gb}")


def _replicate_viewpoint(sample: DataDirectory, output_directory: Path, viewpoint_count: int) -> None:
    """Write scans without edges whose `viewpoint_count` viewpoints all link to the images of `sample`."""
    [sample_scan] = sample.scan_ids
    [sample_node] = read_json(sample.get_graph_path(sample_scan))
    sample_viewpoint = sample_node["image_id"]
    for indices in batched(range(viewpoint_count), VIEWPOINTS_PER_SCAN):
        scan = f"scan{indices[0]}"
        viewpoints = [f"{index:032d}" for index in indices]
        no_edges = [False] * len(viewpoints)
        nodes = [sample_node | {"image_id": viewpoint, "unobstructed": no_edges} for viewpoint in viewpoints]
        write_json(output_directory / "connectivity" / f"{scan}{GRAPH_SUFFIX}", nodes)
        for path in (sample.scans / sample_scan).absolute().glob("*/*"):
            directory = output_directory / "scans" / scan / path.parent.name
            directory.mkdir(parents=True, exist_ok=True)
            if path.suffix == ".conf":
                cameras = [path.read_text().replace(sample_viewpoint, viewpoint) for viewpoint in viewpoints]
                (directory / f"{scan}.conf").write_text("\n".join(cameras))
            else:
                for viewpoint in viewpoints:
                    (directory / path.name.replace(sample_viewpoint, viewpoint)).symlink_to(path)


if __name__ == "__main__":
    tyro.cli(main)
