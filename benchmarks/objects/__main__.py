"""Maps the sample house and the real rooms with every preset, and evaluates their objects."""

from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

import tyro

from benchmarks.objects import metrics, regression
from benchmarks.objects.conditions import Condition, write_capture
from benchmarks.objects.oracles import measure_oracles
from benchmarks.objects.sample_house import SCAN, SampleHouse
from benchmarks.timing import format_markdown_table
from gsvln.jobs.api import Maps
from gsvln.jobs.paths import PATHS
from gsvln.jobs.process import prepare_process
from gsvln.preprocess.cache_plan.tasks import MapBuildSpec
from gsvln.preprocess.config import PRESETS, CaptureConfig, MapConfig
from gsvln.preprocess.job import build_maps
from gsvln.preprocess.worker import MapWorker
from gsvln.shared.data import DataDirectory
from gsvln.shared.devices import select_device
from gsvln.shared.files import read_json
from tests.helpers.released_presets import BY_MASK

CONFIGS = PRESETS | {"by-mask": BY_MASK}
ABSENT_LABELS_PATH = Path(__file__).with_name("absent_labels.json")


@dataclass
class ObjectsBenchmark:
    """Evaluate object segmentation, classification and merging against the ground truth."""

    samples: Path
    """Directory with house/, house-objects.json, living-room-raw/, bedroom/ and vln/buildings/."""
    out: Path
    """Output directory for the maps. Delete it after changing the code."""
    presets: tuple[str, ...] = ("default", "fast")
    """The presets to compare. by-mask is the default preset of 0.3.0."""
    conditions: tuple[Condition, ...] = ("clean", "degraded")
    """degraded has the depth and pose errors of a real scan. The real rooms are evaluated with clean."""
    tune: bool = False
    """Evaluate on the house's tuning set instead of its held-out viewpoints, and print refitted regression weights."""
    ceilings: bool = False
    """Also measure oracles: the best of SAM's masks, and the encoder on ground-truth masks."""

    def run_benchmark(self) -> None:
        """Evaluate every preset in every condition, and print the table."""
        absent_labels = read_json(ABSENT_LABELS_PATH)["tuning" if self.tune else "house"]
        columns = {}
        house_maps = []
        for preset, condition in product(self.presets, self.conditions):
            maps, house = self._build_house_maps(preset, condition)
            house_maps.append((maps, house))
            results: dict[str, object] = {
                **metrics.evaluate_instances(maps, house),
                **metrics.evaluate_queries(maps, house, absent_labels),
                **metrics.evaluate_merged_objects(maps, house),
            }
            if condition == "clean":
                results |= self._evaluate_rooms(preset)
            if self.ceilings:
                builder = MapWorker(MapBuildSpec.from_config(CONFIGS[preset]), select_device().type, 1).builder
                results |= measure_oracles(builder, maps.get_text_scorer(SCAN), house)
            columns[f"{preset}, {condition}"] = results
        print(format_markdown_table(columns))
        if self.tune:
            regression.print_fitted_weights(house_maps, absent_labels)

    def _build_house_maps(self, preset: str, condition: Condition) -> tuple[Maps, SampleHouse]:
        """Map one half of the house as a scan of its own, so that merging cannot use the other half."""
        directory = self.out / f"{'tuning' if self.tune else 'held-out'}-{condition}"
        house = SampleHouse(self.samples)
        house = write_capture(house, house.list_split_nodes(self.tune), condition == "degraded", directory)
        config = replace(CONFIGS[preset], source="equirect", capture=CaptureConfig(skip_check=True))
        return _build_local_maps(house.data, config, directory / preset), house

    def _evaluate_rooms(self, preset: str) -> dict[str, object]:
        living_room_maps, bedroom_maps = (
            _build_local_maps(DataDirectory(self.samples / name), CONFIGS[preset], self.out / name / preset)
            for name in ("living-room-raw", "bedroom")
        )
        rooms = {"living room": (living_room_maps, 0), "bedroom": (bedroom_maps, 1)}
        return {
            **metrics.evaluate_room_queries(rooms, self.samples, read_json(ABSENT_LABELS_PATH)["rooms"]),
            **metrics.evaluate_living_room_boxes(living_room_maps, self.samples),
        }


def _build_local_maps(data: DataDirectory, config: MapConfig, output_directory: Path) -> Maps:
    """Build the missing maps of all scans of `data` in this process, without Ray."""
    spec = MapBuildSpec.from_config(config, data)
    worker = MapWorker(spec, select_device().type, 1)
    build_maps(
        data,
        data.scan_ids,
        spec,
        output_directory,
        lambda tasks, _: (result for task in tasks for result in worker.run_tasks([task])),
    )
    return Maps(output_directory)


if __name__ == "__main__":
    prepare_process()
    tyro.cli(ObjectsBenchmark, registry=PATHS).run_benchmark()
