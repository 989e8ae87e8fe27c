"""Runs the maps job in the test process, on a house with two viewpoints."""

from gsvln.preprocess.cache_plan.tasks import MapBuildSpec
from gsvln.preprocess.job import build_maps
from gsvln.preprocess.sources import layouts
from gsvln.preprocess.worker import MapWorker
from gsvln.shared.data import DataDirectory

ALL_STAGES = "groups embeddings gaussians tokens"


class MapJob:
    """Builds `directory`/maps from `directory`/data, with the config and loaded models of `worker` by default."""

    def __init__(self, directory, worker):
        self.data = directory / "data"
        self.maps = directory / "maps"
        self.worker = worker
        self.shard = self.maps / "house0.h5"
        self.scan = self.data / "scans" / "house0"

    @property
    def viewpoints(self):
        return DataDirectory(self.data).graph("house0").viewpoints

    def run_build(self, rebuild=False, config=None, skip_corrupt_depth=False):
        """Run the job, and return the space-separated stages that the worker ran, by node index."""
        spec = MapBuildSpec.from_config(config or self.worker.spec.config, None, skip_corrupt_depth, self.maps)
        stages = {}

        def execute_tasks(tasks, _):
            stages.update({self.viewpoints.index(task.viewpoint): " ".join(task.stages) for task in tasks})
            worker = MapWorker(spec, "cpu", 2)
            if config is None:
                worker.models = self.worker.models
            return worker.run_tasks(tasks)

        build_maps(DataDirectory(self.data), ["house0"], spec, self.maps, execute_tasks, rebuild)
        return stages

    def get_depth_path(self, node):
        """Return the path of one horizontal depth frame of the viewpoint at index `node`."""
        return self.scan / layouts.list_raw_depth_names(self.viewpoints[node])[7]


def build_with_loaded_models(data, spec, maps_directory, models, rebuild=False):
    """Build all scans in `data` with `spec` and the `models` of another worker, and return the viewpoint count."""
    worker = MapWorker(spec, "cpu", 2)
    worker.models = models
    return build_maps(data, data.scan_ids, spec, maps_directory, lambda tasks, _: worker.run_tasks(tasks), rebuild)
