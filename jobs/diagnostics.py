"""`gsvln doctor`: reports every problem with the models, the machine, the inputs and the shards in one pass."""

import math
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any

import psutil
import torch
from tqdm import tqdm

from gsvln.jobs.scans import select_scans
from gsvln.navigator.config import ModelConfig
from gsvln.navigator.data.annotations import find_split_file
from gsvln.navigator.environment.tasks import TASKS, Task, load_split, read_annotations
from gsvln.preprocess.cache_plan.plan import plan_scan
from gsvln.preprocess.cache_plan.tasks import MapBuildSpec, ViewpointTask
from gsvln.preprocess.cache_plan.validation import validate_same_settings
from gsvln.preprocess.config import MapConfig
from gsvln.preprocess.gaussians.backends.gsplat_build import load_kernels
from gsvln.preprocess.models import PretrainedModel
from gsvln.preprocess.semantics.encoders.clip_config import fetch_tokenizer
from gsvln.preprocess.sources.base import PosedScan, PosedViewpoint
from gsvln.preprocess.sources.registry import create_source
from gsvln.preprocess.worker import MapWorker
from gsvln.shared import weights
from gsvln.shared.boxes import BoxAnnotations
from gsvln.shared.data import DataDirectory
from gsvln.shared.devices import describe_device, select_device
from gsvln.shared.errors import UserError
from gsvln.shared.store import Shard
from gsvln.shared.store.directory import get_shard_path

SPLITS = ("train", "val_seen", "val_unseen", "test")
REQUIRED_SPLITS = ("train", "val_unseen")


class Diagnostics:
    """Checks a setup for `gsvln maps` and training, and estimates the cost of building the remaining maps.

    Args:
        data: The data directory.
        scan_selection: The value of `--scans`.
        maps_directory: The shards to check, if any.
        config: The map settings.
    """

    def __init__(
        self, data: DataDirectory, scan_selection: str, maps_directory: Path | None, config: MapConfig
    ) -> None:
        self.source = create_source(data.to_absolute(), config)
        self.data = self.source.data
        self.scan_selection = scan_selection
        self.maps_directory = maps_directory
        self.config = config
        self.notes: list[str] = []
        """Findings of `find_problems` that are not errors, such as an optional file that is missing."""
        self._scans: list[str] = []
        self._spec: MapBuildSpec | None = None
        self._is_device_usable = True
        self._pending_count = 0
        self._timing_viewpoints: list[PosedViewpoint] = []

    @cached_property
    def _boxes(self) -> BoxAnnotations:
        return BoxAnnotations(self.data)

    def find_problems(self) -> Iterator[str]:
        """Run all checks, and yield every distinct error message as soon as it is known."""
        self.source.validate_dependencies()
        reported_problems = set()
        for check in (
            self._check_models,
            self._check_device,
            self._check_selection,
            self._check_tasks,
            self._check_scans,
        ):
            for problem in check():
                if problem not in reported_problems:
                    reported_problems.add(problem)
                    yield problem

    def estimate_cost(self) -> str:
        """Forecast time and disk usage by building one viewpoint after a warmup. Call `find_problems` first."""
        if self._scans and not self._pending_count:
            return "there is nothing left to build."
        if not (self._spec and self._timing_viewpoints and self._is_device_usable):
            return "unavailable until the models, the GPU (if any) and at least one viewpoint have no problems."
        worker = MapWorker(self._spec, select_device().type, 1)
        with tempfile.TemporaryDirectory() as temporary_directory:
            shard_path = Path(temporary_directory, "viewpoint.h5")
            for posed in (self._timing_viewpoints[0], self._timing_viewpoints[-1]):
                task = ViewpointTask(**vars(posed), boxes=None, output_paths={"map": shard_path})
                start_time = time.perf_counter()
                [result] = worker.run_tasks([task])
                elapsed_seconds = time.perf_counter() - start_time
                if result.error:
                    return f"unavailable, because {result.error}"
            return self._format_forecast(elapsed_seconds, shard_path.stat().st_size)

    def _format_forecast(self, seconds_per_viewpoint: float, bytes_per_viewpoint: int) -> str:
        directory = (self.maps_directory or Path("maps")).absolute()
        free_bytes = shutil.disk_usage(next(path for path in (directory, *directory.parents) if path.exists())).free
        required_bytes = self._pending_count * bytes_per_viewpoint
        gpu_count = torch.cuda.device_count()
        hours, minutes = divmod(math.ceil(self._pending_count * seconds_per_viewpoint / max(gpu_count, 1) / 60), 60)
        hardware = f"{gpu_count} GPU(s)" if gpu_count else f"{psutil.cpu_count()} cores"
        forecast = (
            f"{self._pending_count:,} viewpoints to build at {seconds_per_viewpoint:.1f} s each: about "
            f"{hours} hours {minutes} minutes on this machine's {hardware}, and "
            f"{required_bytes / 1e9:.2f} GB of the {free_bytes / 1e9:.1f} GB free for {directory}."
        )
        if required_bytes > free_bytes:
            forecast += " That does not fit: free some space, or choose another directory."
        return forecast

    def _check_models(self) -> Iterator[str]:
        encoder = PretrainedModel(self.config.clip)
        problems = []
        for model in (PretrainedModel(self.config.segment), encoder):
            problems += _collect_errors(weights.find_weights, model.config.model, model.kind.files, download=False)
        yield from problems
        if not problems:
            self._spec = MapBuildSpec.from_config(self.config, self.data)
            if self.maps_directory:
                self._spec = self._spec.adopt_stored_versions(self.maps_directory)
            if encoder.kind.files == weights.CLIP_FILES:
                yield from _collect_errors(lambda: fetch_tokenizer(encoder.weights, download=False))
        yield from _collect_errors(weights.find_weights, ModelConfig().text_model, weights.TEXT_FILES, download=False)

    def _check_device(self) -> Iterator[str]:
        try:
            device = select_device()
            if device.type == "cuda":
                load_kernels()
            self.notes.append(f"maps and training will use {describe_device(device)}.")
        except (UserError, OSError) as error:
            self._is_device_usable = False
            yield str(error)

    def _check_selection(self) -> Iterator[str]:
        try:
            self._scans = select_scans(self.data, self.scan_selection)
        except (UserError, OSError) as error:
            yield str(error)

    def _check_tasks(self) -> Iterator[str]:
        if self.source.has_annotations:
            for task in TASKS.values():
                yield from self._check_annotations(task)

    def _check_annotations(self, task: Task) -> Iterator[str]:
        present_splits = [split for split in SPLITS if find_split_file(self.data, task.dataset, split)]
        if self._scans:  # Loading a split requires the graphs.
            for split in present_splits:
                yield from _collect_errors(load_split, self.data, task, split)
        if task.read_split is not read_annotations:  # A task with a custom reader may use other file names.
            return
        is_task_in_use = bool(present_splits) or not task.has_objects
        for split in SPLITS:
            if split in present_splits:
                continue
            message = f"{self.data.annotations(task.dataset)} has no {task.dataset}_{split}.json. Run `gsvln download`."
            if split in REQUIRED_SPLITS and is_task_in_use:
                yield message
            else:
                self.notes.append(message)
        if task.has_objects and present_splits:
            yield from _collect_errors(self._boxes.validate_present)

    def _check_scans(self) -> Iterator[str]:
        if self.maps_directory and self._spec:
            yield from _collect_errors(validate_same_settings, self.maps_directory, self._spec, self._scans)
        missing_scans = []
        with ThreadPoolExecutor() as thread_pool:
            for scan_id in tqdm(self._scans, "checking", unit="scan"):
                try:
                    scan = self.source.load_scan(scan_id, self.maps_directory)
                    has_boxes = self._boxes.covers_scan(scan.graph)
                except (UserError, OSError) as error:
                    yield str(error)
                    continue
                if notice := scan.describe_convention():
                    self.notes.append(notice)
                if has_boxes:
                    for viewpoint in scan.graph.viewpoints:
                        yield from _collect_errors(self._boxes.read_boxes, scan_id, viewpoint)
                pending_viewpoints, shard_problems = self._check_shard(scan)
                yield from shard_problems
                self._pending_count += len(pending_viewpoints)
                if pending_viewpoints and not scan.files.entries:
                    missing_scans.append(scan_id)
                else:
                    yield from self._check_images(scan, pending_viewpoints, thread_pool)
        if missing_scans:
            present_scans = [scan_id for scan_id in self._scans if scan_id not in missing_scans]
            yield self.source.describe_missing_scans(missing_scans, present_scans)

    def _check_shard(self, scan: PosedScan) -> tuple[list[str], list[str]]:
        """Return the viewpoints whose images must still be read, and the problems of the scan's shard."""
        pending_viewpoints = list(scan.graph.viewpoints)
        if not self.maps_directory:
            return pending_viewpoints, []
        path = get_shard_path(self.maps_directory, scan.graph.scan)
        if not path.exists() and not scan.files.entries:  # The missing images are reported instead.
            return pending_viewpoints, []
        is_complete = path.exists()
        try:
            if path.exists():
                with Shard(path) as shard:
                    shard.verify_checksums()
            if self._spec:
                plan = plan_scan(self.source, scan, self._boxes, self._spec, self.maps_directory)
                pending_viewpoints = [task.viewpoint for task in plan.tasks]
                is_complete = is_complete and not plan.tasks and not plan.viewpoints_to_pool
                plan.raise_on_conflicts()
                plan.raise_on_earlier_version()
        except (UserError, OSError) as error:
            return pending_viewpoints, [str(error)]
        if is_complete:
            return pending_viewpoints, []
        state = "incomplete" if path.exists() else "missing"
        return pending_viewpoints, [f"{path} is {state}. Build it with `make maps`, with the same paths and settings."]

    def _check_images(self, scan: PosedScan, viewpoints: list[str], thread_pool: Executor) -> Iterator[str]:
        posed_viewpoints = [scan.get_viewpoint(scan.graph.node(viewpoint)) for viewpoint in viewpoints]
        all_problems = thread_pool.map(self.source.find_input_problems, posed_viewpoints)
        for posed, problems in zip(posed_viewpoints, all_problems, strict=True):
            yield from problems
            if not problems and len(self._timing_viewpoints) < 2:
                self._timing_viewpoints.append(posed)


def _collect_errors(check: Callable[..., object], *args: Any, **kwargs: Any) -> list[str]:
    """Call `check`, and return the message of the `UserError` or `OSError` that it raises, if any."""
    try:
        check(*args, **kwargs)
    except (UserError, OSError) as error:
        return [str(error)]
    return []
