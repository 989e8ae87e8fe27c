"""`make bench-maps`: the time per stage and the quality of our presets and of the library baselines."""

import tempfile
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
import tyro
from jaxtyping import Float

from benchmarks.library_baseline import LibraryBaseline
from benchmarks.timing import Stopwatch, describe_hardware, format_markdown_table
from gsvln.jobs.paths import PATHS
from gsvln.preprocess.builder import ViewpointMap
from gsvln.preprocess.cache_plan.tasks import MapBuildSpec
from gsvln.preprocess.config import PRESETS, ClipConfig
from gsvln.preprocess.models import PretrainedModel
from gsvln.preprocess.panorama import Panorama
from gsvln.preprocess.query.text_scorer import TextScorer
from gsvln.preprocess.semantics.grouping.groups import describe_groups
from gsvln.preprocess.worker import MapWorker
from gsvln.shared import weights
from gsvln.shared.devices import select_compute_dtype, select_device
from gsvln.shared.files import write_json
from gsvln.shared.store import TierData, write_shard
from tests.helpers.samples import (
    Queries,
    hits_any_box,
    measure_novel_view,
    read_query_panoramas,
    read_sample_graph,
    read_sample_panorama,
)
from tests.helpers.synthetic import build_map_from_groups

TUNED_BASELINE = "tuned-baseline"
LIBRARY_DEFAULTS = "library-defaults"
TOTAL_LABEL = "Total, s"
BEDROOM_NODE = 1  # The other two nodes of the bedroom are the novel views.

Results = dict[str, Any]


@dataclass
class MapsBenchmark:
    """Map a real living room with every method, and measure speed and quality."""

    samples: Path
    """Directory with living-room-raw/, living-room-queries.json, bedroom/ and photos/."""
    out: Path
    """Output directory for results.json."""
    routes: tuple[str, ...] = ("fast", "default", "fine", "paper", TUNED_BASELINE, LIBRARY_DEFAULTS)
    """The methods to compare: presets, tuned-baseline or library-defaults."""

    def run_benchmark(self) -> None:
        """Measure every method, saving the results as they arrive, and print the table."""
        unknown_methods = set(self.routes) - {*PRESETS, TUNED_BASELINE, LIBRARY_DEFAULTS}
        if unknown_methods:
            raise SystemExit(
                f"--routes must be presets, {TUNED_BASELINE} or {LIBRARY_DEFAULTS}, got {sorted(unknown_methods)}."
            )
        device = select_device()
        columns = {}
        for method in self.routes:
            measure_method = self._measure_preset if method in PRESETS else self._measure_baseline
            columns[method] = measure_method(method, device)
            write_json(self.out / "results.json", columns)
        first_method = self.routes[0]
        for results in columns.values():
            results[f"Time relative to `{first_method}`"] = results[TOTAL_LABEL] / columns[first_method][TOTAL_LABEL]
        print(describe_hardware(device), format_markdown_table(columns), sep="\n\n")

    @cached_property
    def _query_panoramas(self) -> dict[str, tuple[Panorama, Queries]]:
        return read_query_panoramas(self.samples)

    def _measure_preset(self, preset: str, device: torch.device) -> Results:
        builder = MapWorker(MapBuildSpec.from_config(PRESETS[preset]), device.type, 1).builder
        scorer = TextScorer(PretrainedModel(PRESETS[preset].clip))
        sample_results: Results = {}
        if preset in ("fast", "default"):  # This also warms up the code that all methods use.
            for sample in ("bedroom", "photos 1", "photos 2"):
                [viewpoint_map] = builder.build_maps([self._query_panoramas[sample][0]])
                sample_results |= self._count_query_hits(sample, scorer, *_get_instances(viewpoint_map))
                if sample == "bedroom":
                    sample_results |= self._measure_bedroom_views(viewpoint_map)

        stopwatch = Stopwatch()
        timed_builder = replace(builder, timer=stopwatch.time_stage)
        repeat_count = 3 if preset == "fast" else 1
        for _ in range(repeat_count):
            [viewpoint_map] = timed_builder.build_maps([self._decode_living_room(stopwatch)])
            shard_bytes = _write_temporary_shard(viewpoint_map, stopwatch)
        results = self._summarize_living_room(viewpoint_map, stopwatch, repeat_count, shard_bytes)
        results |= self._count_query_hits("living room", scorer, *_get_instances(viewpoint_map))
        return results | sample_results

    def _measure_baseline(self, method: str, device: torch.device) -> Results:
        if method == LIBRARY_DEFAULTS:
            baseline = LibraryBaseline.from_pretrained(device)
        else:
            baseline = LibraryBaseline.from_pretrained(device, select_compute_dtype(device), points_per_crop=16)
        stopwatch = Stopwatch()
        viewpoint_map, instances = baseline.build_map(self._decode_living_room(stopwatch), stopwatch.time_stage)
        shard_bytes = _write_temporary_shard(viewpoint_map, stopwatch)
        results = self._summarize_living_room(viewpoint_map, stopwatch, 1, shard_bytes)
        scorer = TextScorer(PretrainedModel(ClipConfig(weights.CLIP_B16)))
        results |= self._count_query_hits("living room", scorer, instances.features.numpy(), instances.directions)
        if method == LIBRARY_DEFAULTS:
            results |= self._measure_bedroom_views(self._fit_uniform_bedroom(device))
        return results

    def _fit_uniform_bedroom(self, device: torch.device) -> ViewpointMap:
        """Fit the bedroom as a single instance. Uniform initialization ignores masks, so SAM need not run."""
        panorama = self._query_panoramas["bedroom"][0].to(device)
        labels = torch.zeros(6, 224, 224, dtype=torch.long, device=device)
        groups = describe_groups(labels, panorama.get_cube_cameras(224))
        features = torch.eye(36, device=device)
        return build_map_from_groups(panorama, groups, features, features[:1], PRESETS["paper"])

    def _decode_living_room(self, stopwatch: Stopwatch) -> Panorama:
        with stopwatch.time_stage("decode and stitch"):
            return read_sample_panorama(self.samples / "living-room-raw")

    def _summarize_living_room(
        self, viewpoint_map: ViewpointMap, stopwatch: Stopwatch, repeat_count: int, shard_bytes: int
    ) -> Results:
        quality = measure_novel_view(viewpoint_map, self._query_panoramas["living room"][0])
        return stopwatch.compute_stage_means(repeat_count) | {
            TOTAL_LABEL: stopwatch.total_seconds / repeat_count,
            "Gaussians": len(viewpoint_map.gaussians.means_m),
            "Instances": len(viewpoint_map.tokens.instance_features),
            "Shard size, MB": shard_bytes / 1e6,
            "PSNR, dB": quality["psnr"],
            "Median depth error, mm": 1000 * quality["depth_error_m"],
        }

    def _measure_bedroom_views(self, viewpoint_map: ViewpointMap) -> Results:
        """Render the bedroom's map from its training viewpoint and from the two neighbouring viewpoints."""
        directory = self.samples / "bedroom"
        positions_m = read_sample_graph(directory).positions_m
        offsets_m = positions_m - positions_m[BEDROOM_NODE]
        training_view, *novel_views = [
            measure_novel_view(viewpoint_map, read_sample_panorama(directory, node), tuple(offsets_m[node]))
            for node in (BEDROOM_NODE, 0, 2)
        ]
        return {
            "Bedroom: PSNR, dB": training_view["psnr"],
            "Bedroom, novel views: PSNR, dB": fmean(view["psnr"] for view in novel_views),
            "Bedroom, novel views: median depth error, mm": 1000 * fmean(view["depth_error_m"] for view in novel_views),
        }

    def _count_query_hits(
        self,
        sample: str,
        scorer: TextScorer,
        features: Float[np.ndarray, "instance feature_dim"],
        offsets: Float[np.ndarray, "instance 3"],
    ) -> Results:
        """Count the queries of `sample` whose top instance lies in the direction of a ground-truth box."""
        panorama, queries = self._query_panoramas[sample]
        hit_count = 0
        for text, boxes in queries.items():
            top_index = scorer.score_text(text, features).argmax()
            hit_count += hits_any_box(panorama, offsets[top_index], boxes)
        return {f"{sample.capitalize()}: query hits": f"{hit_count} of {len(queries)}"}


def _get_instances(
    viewpoint_map: ViewpointMap,
) -> tuple[Float[np.ndarray, "instance feature_dim"], Float[np.ndarray, "instance 3"]]:
    """Return the instances' features, and their centres, or their directions where they have no depth."""
    tokens = viewpoint_map.tokens
    offsets = np.where(np.isnan(tokens.instance_centres_m), tokens.instance_directions, tokens.instance_centres_m)
    return tokens.instance_features, offsets


def _write_temporary_shard(viewpoint_map: ViewpointMap, stopwatch: Stopwatch) -> int:
    """Time writing all tiers of `viewpoint_map`, and return the shard's size in bytes."""
    records = [viewpoint_map.groups, viewpoint_map.semantics, viewpoint_map.gaussians, viewpoint_map.tokens]
    with tempfile.TemporaryDirectory() as directory, stopwatch.time_stage("write"):
        path = Path(directory, "scan.h5")
        write_shard(path, "scan", ["viewpoint"], np.zeros((1, 3)), *(TierData({}, [record]) for record in records))
        return path.stat().st_size


if __name__ == "__main__":
    tyro.cli(MapsBenchmark, registry=PATHS).run_benchmark()
