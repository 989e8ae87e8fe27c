"""A long-lived worker that decodes on many threads, computes on one, and writes a partial shard per task and part."""

import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from gsvln.preprocess.builder import FitResult, LazyModels, MapBuilder, ViewpointMap
from gsvln.preprocess.cache_plan.stored_settings import Note, StoredTiers
from gsvln.preprocess.cache_plan.tasks import MapBuildSpec, TaskResult, ViewpointTask
from gsvln.preprocess.gaussians.backends import gsplat_build
from gsvln.preprocess.objects import embed_objects
from gsvln.preprocess.panorama import Panorama
from gsvln.preprocess.sources.registry import create_source
from gsvln.preprocess.stages import uses_depth
from gsvln.shared.errors import UserError
from gsvln.shared.gpu_memory import gpu_memory
from gsvln.shared.records import Gaussians, GroupLabels, Objects, Record, Semantics
from gsvln.shared.staleness import describe_stitching
from gsvln.shared.store import Shard, TierData, write_shard


@dataclass(frozen=True)
class _LoadedTask:
    """A task with all of its inputs in memory."""

    task: ViewpointTask
    panorama: Panorama
    skipped_depth_names: list[str]
    cached_records: dict[str, Any]  # By tier.
    cached_notes: dict[str, Note]  # By tier.


class MapWorker:
    """Builds the maps and objects of viewpoint tasks.

    `run_tasks` is thread-safe. Concurrent calls let one batch be decoded, grouped, pooled or written while another
    occupies the compute thread.

    Args:
        spec: The settings and models. The models are loaded on first use.
        device: "cpu" or "cuda".
        decoder_count: The number of threads that decode images.
    """

    def __init__(self, spec: MapBuildSpec, device: str, decoder_count: int) -> None:
        self.spec = spec
        self.device = torch.device(device)
        self.source = create_source(spec.data, spec.config)
        self.models = LazyModels(spec.segmenter, spec.encoder, self.device)
        self.decode_executor = ThreadPoolExecutor(decoder_count)
        self.compute_executor = ThreadPoolExecutor(1)
        self._kernel_lock = threading.Lock()

    @property
    def builder(self) -> MapBuilder:
        gpu_executor = self.compute_executor if self.device.type == "cuda" else None
        return MapBuilder(self.models, self.spec.config, gpu_executor=gpu_executor)

    def run_tasks(self, tasks: list[ViewpointTask]) -> list[TaskResult]:
        """Run `tasks` as one batch, and return their results in any order.

        An invalid input fails only its task. Any other error, such as a full disk, is raised.
        """
        if self.device.type == "cuda":
            with self._kernel_lock:  # The first call may compile the kernels, and must fail before any model runs.
                gsplat_build.load_kernels()
        futures = [self.decode_executor.submit(self._load_task, task) for task in tasks]
        failures = []
        loaded_tasks = []
        for task, future in zip(tasks, futures, strict=True):
            try:
                loaded_tasks.append(future.result())
            except UserError as error:
                failures.append(TaskResult(task, str(error)))

        batches = defaultdict(list)  # The viewpoints of a batch must reuse the same tiers.
        for loaded in loaded_tasks:
            if "map" in loaded.task.output_paths:
                batches[frozenset(loaded.cached_records)].append(loaded)
        for batch in batches.values():
            for loaded, viewpoint_map in zip(batch, self._build_maps(batch), strict=True):
                self._write_map(loaded, viewpoint_map)
        for loaded in loaded_tasks:
            if "objects" in loaded.task.output_paths:
                objects = self._run_on_compute_thread(partial(self._embed_objects, loaded))
                self._write_part(loaded.task, "objects", [(objects, self._make_colour_note(loaded.task, Objects.tier))])
        return failures + [TaskResult(loaded.task) for loaded in loaded_tasks]

    def _load_task(self, task: ViewpointTask) -> _LoadedTask:
        records = {}
        notes = {}
        for tier, path in task.cached_tiers.items():
            with Shard(path) as shard:
                stored = StoredTiers(shard)
                records[tier] = stored.read_record(tier, task.viewpoint)
                notes[tier] = stored.read_notes(tier)[task.viewpoint]
        if Gaussians.tier not in task.stages or self.spec.config.no_depth:
            return _LoadedTask(task, self.source.read_colour(task), [], records, notes)
        panorama, skipped_depth_names = self.source.read_rgbd(task, self.spec.skip_corrupt_depth)
        return _LoadedTask(task, panorama, skipped_depth_names, records, notes)

    def _build_maps(self, batch: list[_LoadedTask]) -> Sequence[ViewpointMap]:
        def get_cached_records(tier: str) -> list[Any]:
            return [loaded.cached_records[tier] for loaded in batch if tier in loaded.cached_records]

        builder = self.builder
        build = partial(
            builder.build_maps,
            [loaded.panorama for loaded in batch],
            get_cached_records(GroupLabels.tier),
            get_cached_records(Semantics.tier),
            [FitResult(gaussians, {}) for gaussians in get_cached_records(Gaussians.tier)],
        )
        # On a GPU, the builder submits only its GPU stages to the compute thread.
        return build() if builder.gpu_executor else self._run_on_compute_thread(build)

    def _embed_objects(self, loaded: _LoadedTask) -> Objects:
        panorama = loaded.panorama.to(self.device)
        return embed_objects(self.models.encoder, panorama, loaded.task.boxes or [], self.spec.config.clip)

    def _run_on_compute_thread[T](self, function: Callable[[], T]) -> T:
        return self.compute_executor.submit(gpu_memory.retry_on_oom, function).result()

    def _write_map(self, loaded: _LoadedTask, viewpoint_map: ViewpointMap) -> None:
        task = loaded.task
        input_hashes = task.files.get_hashes() | task.hash_other_inputs(Gaussians.tier)
        input_hashes |= describe_stitching(input_hashes)
        notes = {tier: self._make_colour_note(task, tier) for tier in (GroupLabels.tier, Semantics.tier)}
        notes[Gaussians.tier] = viewpoint_map.quality | {"skipped": loaded.skipped_depth_names, "inputs": input_hashes}
        if uses_depth(GroupLabels.tier, self.spec.all_settings):
            notes[GroupLabels.tier] = {"inputs": input_hashes}
        notes |= loaded.cached_notes
        records = [
            (viewpoint_map.groups, notes[GroupLabels.tier]),
            (viewpoint_map.semantics, notes[Semantics.tier]),
            (viewpoint_map.gaussians, notes[Gaussians.tier]),
            (viewpoint_map.tokens, notes[Gaussians.tier]),
        ]
        self._write_part(task, "map", records)

    def _make_colour_note(self, task: ViewpointTask, tier: str) -> Note:
        """Return the note of a `tier` that does not depend on depth."""
        hashes = task.files.get_hashes()
        colour_hashes = {name: hashes[name] for name in self.source.list_colour_names(task.files, task.viewpoint)}
        return {"inputs": colour_hashes | task.hash_other_inputs(tier)}

    def _write_part(self, task: ViewpointTask, part: str, records: Sequence[tuple[Record, Note]]) -> None:
        tiers = [TierData(self.spec.get_tier_settings(record.tier), [record], [note]) for record, note in records]
        positions_m = task.world_from_camera[None, :3, 3]
        path = task.output_paths[part]
        write_shard(path, task.files.scan, [task.viewpoint], positions_m, *tiers, as_given=self.spec.as_given)
