"""Measures the startup time and memory of training with a million synthetic instructions over 90 scans."""

import json
import shutil
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import tyro

from gsvln.navigator.environment.tasks import TASKS, load_split
from gsvln.shared.data import DataDirectory
from tests.helpers.synthetic import write_random_maps

INSTRUCTIONS_PER_PATH = 6  # as in PREVALENT
MIN_PATH_LENGTH_M = 5
MAX_PATH_LENGTH_M = 14
MEMORY_WINDOW_COUNT = 6


def main(data: Path, out: Path, instructions: int = 1_000_000, minutes: float = 2) -> None:
    """Train on real instructions paired with random paths, from which the policy learns nothing.

    Args:
        data: Directory with connectivity/ and annotations/.
        out: Output directory, which must not contain a run yet.
        instructions: The number of synthetic instructions.
        minutes: The training budget.
    """
    data_directory = DataDirectory(data)
    maps_directory = write_random_maps(data_directory, out / "maps")
    augment_path = out / "synthetic.jsonl"
    if not augment_path.exists():
        _write_instructions(data_directory, augment_path, instructions)
    # Training rejects instructions in the scans of any unseen split. Omitting the test split makes its scans usable.
    annotations_directory = out / "annotations"
    annotations_directory.mkdir(exist_ok=True)
    for name in ("R2R_train.json", "R2R_val_unseen.json"):
        shutil.copyfile(data_directory.annotations("R2R") / name, annotations_directory / name)
    train_flags = [
        f"--data={data}",
        f"--annotations-dir={annotations_directory}",
        f"--maps={maps_directory}",
        f"--run={out / 'run'}",
        f"--augment={augment_path}",
        f"--budget.minutes={minutes}",
        "--train.validations=1",
        "--train.validation-episodes=64",
    ]
    _measure_training(train_flags, out / "train.log")


def _measure_training(train_flags: list[str], log_path: Path) -> None:
    """Run `gsvln train`, and print the time to its first step and its memory afterwards."""
    command = [sys.executable, "-m", "gsvln", "train", *train_flags]
    rss_bytes = []
    start_time = time.perf_counter()
    with log_path.open("w") as log_file, psutil.Popen(command, stderr=log_file) as job:
        while job.poll() is None and b"step=" not in log_path.read_bytes():
            time.sleep(0.1)
        print(f"First step after {time.perf_counter() - start_time:.0f} s")
        while job.poll() is None:
            rss_bytes.append(job.memory_info().rss)
            time.sleep(0.5)
    if job.returncode:
        raise SystemExit(f"`gsvln train` exited with status {job.returncode}. See {log_path}.")
    peaks_gb = [f"{window.max() / 1e9:.2f}" for window in np.array_split(rss_bytes, MEMORY_WINDOW_COUNT)]
    print(f"Peak GB in {MEMORY_WINDOW_COUNT} equal intervals of the run: {', '.join(peaks_gb)}")


def _write_instructions(data: DataDirectory, output_path: Path, instruction_count: int) -> None:
    """Write JSON lines that pair R2R's training instructions with random shortest paths outside val_unseen."""
    rng = np.random.default_rng(0)
    instructions = [episode.instruction for episode in load_split(data, TASKS["r2r"], "train")]
    unseen_scans = {episode.scan for episode in load_split(data, TASKS["r2r"], "val_unseen")}
    graph_endpoints = []
    for graph in map(data.graph, sorted(set(data.scan_ids) - unseen_scans)):
        endpoints = np.argwhere((graph.distances_m > MIN_PATH_LENGTH_M) & (graph.distances_m < MAX_PATH_LENGTH_M))
        if len(endpoints):
            graph_endpoints.append((graph, endpoints))
    with output_path.open("w") as file:
        for index in range(instruction_count):
            if index % INSTRUCTIONS_PER_PATH == 0:
                graph, endpoints = graph_endpoints[rng.integers(len(graph_endpoints))]
                start_node, goal_node = endpoints[rng.integers(len(endpoints))]
                path = [graph.viewpoints[node] for node in graph.find_shortest_path(start_node, goal_node)]
            record = {
                "instr_id": str(index),
                "scan": graph.scan,
                "path": path,
                "heading": rng.uniform(0, 6),
                "instruction": instructions[rng.integers(len(instructions))],
            }
            print(json.dumps(record), file=file)


if __name__ == "__main__":
    tyro.cli(main)
