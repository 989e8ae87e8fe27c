"""Times every command and API call, on a finished demo or on a replicated dataset of Matterport3D's size."""

import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tyro

import gsvln
from benchmarks.replication import replicate_dataset
from benchmarks.timing import Stopwatch, format_markdown_table

GSVLN_COMMAND = [sys.executable, "-m", "gsvln"]
QUERY = "a fireplace"


def measure_latency(
    folder: Path, run: Path, other: Path | None = None, r4r: Path | None = None, built: bool = False
) -> None:
    """Time every command once from start to exit, and every Python call twice.

    Args:
        folder: Directory with data/ and maps/.
        run: An R2R run trained on them.
        other: A second run for `compare`. By default `run` is compared with itself.
        r4r: An R4R run, to time its evaluation too.
        built: Also time `maps` and `doctor`, which requires complete maps with the default settings.
    """
    data_directory = folder / "data"
    maps_directory = folder / "maps"
    export_directory = folder / "exports"
    maps = gsvln.Maps(maps_directory)
    scan = max(maps.scans, key=lambda scan_id: len(maps.viewpoints(scan_id)))
    viewpoint = next(iter(maps.viewpoints(scan)))

    commands: dict[str, list[Any]] = {"`--help`": ["--help"], "`train --help`": ["train", "--help"]}
    if built:
        commands["`maps`, with nothing to build"] = ["maps", "--data", data_directory, "--out", maps_directory]
        commands["`doctor --maps`"] = ["doctor", "--data", data_directory, "--maps", maps_directory]
    commands |= {
        "`info`": ["info", maps_directory],
        "`objects` of the largest scan, uncached": ["objects", maps_directory, "--scan", scan],
        "`objects` of the largest scan, cached": ["objects", maps_directory, "--scan", scan],
        "`query`": ["query", maps_directory, QUERY],
        "`eval`, R2R": ["eval", "--run", run],
        "`score`, R2R": ["score", run / "val_unseen.json", "--data", data_directory],
        "`compare`, with cached results": ["compare", run, other or run],
        "`report RUN`, with a cached result": ["report", run],
    }
    if r4r:
        commands["`eval`, R4R"] = ["eval", "--run", r4r]
        commands["`score`, R4R"] = ["score", r4r / "val_unseen.json", "--task=r4r", "--data", data_directory]
    commands["`report MAPS`"] = ["report", maps_directory]
    export_arguments: dict[str, list[Any]] = {
        "a viewpoint": ["--scan", scan, "--viewpoint", viewpoint, "--out", export_directory / "viewpoint.ply"],
        "the largest scan": ["--scan", scan, "--out", export_directory / "scan.ply"],
        "tokens": ["--format=tokens", "--out", export_directory / "tokens"],
        "features": ["--format=features", "--out", export_directory / "views.hdf5"],
    }
    for name, arguments in export_arguments.items():
        commands[f"`export`, {name}"] = ["export", maps_directory, *arguments]

    stopwatch = Stopwatch()
    for label, arguments in commands.items():
        with stopwatch.time_stage(label):
            subprocess.run([*GSVLN_COMMAND, *arguments], check=True, capture_output=True)
    shutil.rmtree(export_directory)
    with stopwatch.time_stage("`view` of the largest scan, until it serves"):
        _wait_for_viewer(maps_directory, scan)

    agent = gsvln.Agent(run)
    api_calls: dict[str, Callable[[], object]] = {
        "Maps": lambda: gsvln.Maps(maps_directory),
        "gaussians": lambda: maps.gaussians(scan, viewpoint),
        "tokens": lambda: maps.tokens(scan, viewpoint),
        "render": lambda: maps.render(scan, viewpoint),
        "query": lambda: maps.query(QUERY),
        "scores": lambda: maps.scores(QUERY, scan),
        "navigate": lambda: agent.navigate("Walk past the sofa and stop by the door.", scan, viewpoint),
    }
    for name, api_call in api_calls.items():
        for ordinal in ("first", "second"):
            with stopwatch.time_stage(f"Python: `{name}`, {ordinal} call"):
                api_call()
    print(format_markdown_table({"Seconds": stopwatch.stage_seconds}))
    print(f"\nThe run's report is {(run / 'report.html').stat().st_size / 1e6:.1f} MB.")


def _wait_for_viewer(maps_directory: Path, scan: str) -> None:
    """Start `gsvln view`, and kill it once it has printed its URL."""
    command = [*GSVLN_COMMAND, "view", str(maps_directory), "--scan", scan]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout
        next(line for line in process.stdout if line.startswith("http"))
        process.kill()


if __name__ == "__main__":
    tyro.extras.subcommand_cli_from_dict({"replicate": replicate_dataset, "measure": measure_latency})
