"""Times the interfaces to other codebases: importing a feature file of DUET's size, and stepping `Environment`."""

import resource
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import h5py
import numpy as np
import tyro

import gsvln
from benchmarks.timing import Stopwatch, format_markdown_table
from gsvln.jobs.paths import PATHS
from gsvln.navigator.environment.tasks import TASKS
from gsvln.shared.data import DataDirectory

FEATURE_DIM = 768
CLASS_COUNT = 1000  # ImageNet logits, which follow the features in every row


def time_feature_round_trip(data: Path, out: Path) -> None:
    """Time `gsvln import` and `gsvln export` on random features, and check that the round trip is exact in float16.

    Args:
        data: Directory with connectivity/.
        out: Output directory. The feature file, 3 GB for 90 scans, is generated once and reused.
    """
    feature_path = out / "features.hdf5"
    maps_directory = out / "maps"
    export_path = out / "exported.hdf5"
    if not feature_path.exists():
        # In another process, because the import's peak memory includes what it inherits from this one.
        with ProcessPoolExecutor(1) as executor:
            executor.submit(_write_random_features, DataDirectory(data), feature_path).result()

    stopwatch = Stopwatch()
    with stopwatch.time_stage("import"):
        _run_gsvln("import", feature_path, "--data", data, "--out", maps_directory, "--overwrite")
    import_peak_gb = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e9
    with stopwatch.time_stage("export"):
        _run_gsvln("export", maps_directory, "--format=features", "--out", export_path, "--overwrite")
    with h5py.File(feature_path) as original, h5py.File(export_path) as exported:
        is_exact = [
            np.array_equal(original[key][:, :FEATURE_DIM].astype(np.float16), exported[key][:]) for key in original
        ]
    results = {
        **stopwatch.compute_stage_means(),
        "Import, peak GB": import_peak_gb,
        "Exact viewpoints": f"{sum(is_exact)} of {len(is_exact)}",
    }
    print(format_markdown_table({"": results}))


def time_environment(data: Path, maps: Path | None = None) -> None:
    """Time an agent that follows the ground-truth paths of val_unseen, on every task.

    Args:
        data: Directory with connectivity/ and annotations/.
        maps: Directory of shards. If set, the agent also reads the tokens at every step.
    """
    columns = {}
    for task_name in TASKS:
        environment = gsvln.Environment(data, maps, task_name, answers=True)
        stopwatch = Stopwatch()
        step_count = 0
        with stopwatch.time_stage("rollout"):
            for observation in environment:
                ground_truth_path, object_id = environment.reference()
                for action in [*ground_truth_path[1:], None]:
                    if maps:
                        _ = observation.tokens  # They load lazily.
                    observation = environment.step(action, object_id)
                step_count += len(ground_truth_path)
        columns[task_name] = {
            "Episodes": len(environment),
            "SR": environment.scores()["sr"],
            "Steps a second": round(step_count / stopwatch.total_seconds),
        }
    print(format_markdown_table(columns))


def _run_gsvln(*arguments: str | Path) -> None:
    subprocess.run([sys.executable, "-m", "gsvln", *arguments], check=True)


def _write_random_features(data: DataDirectory, path: Path) -> None:
    """Write features as HAMT's script does: float32 values, stored as float64 with gzip."""
    rng = np.random.default_rng(0)
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_suffix(".tmp")
    with h5py.File(temporary_path, "w") as file:
        for scan in data.scan_ids:
            for viewpoint in data.graph(scan).viewpoints:
                values = rng.standard_normal((36, FEATURE_DIM + CLASS_COUNT), np.float32)
                key = f"{scan}_{viewpoint}"
                file.create_dataset(key, data=values, dtype="float", compression="gzip", compression_opts=1)
    temporary_path.rename(path)


if __name__ == "__main__":
    tyro.extras.subcommand_cli_from_dict(
        {"features": time_feature_round_trip, "environment": time_environment}, registry=PATHS
    )
