"""The rest of gsvln reads panoramas only through `PanoramaSource`."""

import shutil
import subprocess
import sys
from dataclasses import replace
from typing import get_args

import numpy as np
import torch
from PIL import Image

from gsvln.jobs.diagnostics import Diagnostics
from gsvln.preprocess.cache_plan.tasks import MapBuildSpec
from gsvln.preprocess.config import Source
from gsvln.preprocess.panorama import Panorama
from gsvln.preprocess.sources import layouts
from gsvln.preprocess.sources.base import PanoramaSource
from gsvln.preprocess.sources.files import FileEntry, ScanFiles
from gsvln.preprocess.sources.images import decode_colour, decode_depth
from gsvln.preprocess.sources.registry import SOURCES
from gsvln.preprocess.sources.stored import read_stored_panorama
from gsvln.shared.data import DataDirectory
from gsvln.shared.store import Shard
from tests.helpers.fakes import LIGHT_CONFIG, copy_first_viewpoints
from tests.helpers.map_job import build_with_loaded_models
from tests.helpers.synthetic import make_box_room

FACE_SIZE = 64


class StackedFacesSource(PanoramaSource):
    """Reads `<scan>/<viewpoint>/{colour,range}.png`, in which the six cube faces are stacked vertically."""

    has_annotations = False

    def list_files(self, scan):
        paths = (self.data.scans / scan).glob("*/*.png")
        return ScanFiles(scan, {f"{path.parent.name}/{path.name}": FileEntry(str(path)) for path in paths})

    def list_colour_names(self, files, viewpoint):
        return [f"{viewpoint}/colour.png"]

    def list_depth_names(self, files, viewpoint):
        return [f"{viewpoint}/range.png"]

    def read_colour(self, posed):
        [name] = self.list_colour_names(posed.files, posed.viewpoint)
        colour = torch.tensor(decode_colour(posed.files, name, FACE_SIZE, 6 * FACE_SIZE))
        return Panorama.from_colour(colour.unflatten(0, (6, -1)), posed.world_from_camera[:3, :3])

    def read_rgbd(self, posed, skip_corrupt_depth=False):
        [name] = self.list_depth_names(posed.files, posed.viewpoint)
        range_m = torch.tensor(decode_depth(posed.files, name, posed.files.read_bytes(name)) / np.float32(1000))
        return replace(self.read_colour(posed), range_m=range_m.unflatten(0, (6, -1))), []


def test_a_new_source_class_serves_maps_doctor_and_reports(houses, worker, tmp_path, monkeypatch):
    monkeypatch.setitem(SOURCES, "stacked", StackedFacesSource)
    config = replace(LIGHT_CONFIG, source="stacked")
    data = copy_first_viewpoints(houses, tmp_path / "data", 1)
    [viewpoint] = data.graph("house0").viewpoints
    shutil.rmtree(data.scans)
    directory = data.scans / "house0" / viewpoint
    directory.mkdir(parents=True)
    room, _ = make_box_room(FACE_SIZE)
    Image.fromarray(room.colour.flatten(0, 1).numpy()).save(directory / "colour.png")
    problems = list(Diagnostics(data, "all", None, config).find_problems())
    assert f"scan house0: {viewpoint}/range.png is missing." in problems

    range_mm = (1000 * room.range_m.nan_to_num()).flatten(0, 1).numpy().astype(np.uint16)
    Image.fromarray(range_mm).save(directory / "range.png")
    spec = MapBuildSpec.from_config(config)
    assert build_with_loaded_models(data, spec, tmp_path / "maps", worker.models) == 1
    assert build_with_loaded_models(data, spec, tmp_path / "maps", worker.models) == 0
    with Shard(tmp_path / "maps" / "house0.h5") as shard:
        assert len(shard.gaussians(viewpoint).means_m) > 0
        assert read_stored_panorama(shard, viewpoint, data).colour.equal(room.colour)


def test_every_value_of_the_source_flag_is_registered():
    assert set(get_args(Source)) == SOURCES.keys()


def test_a_stored_panorama_is_read_only_from_unchanged_images(job):
    viewpoint = job.viewpoints[0]
    image_path = job.scan / layouts.list_raw_colour_names(viewpoint)[1]
    with Shard(job.shard) as shard:
        assert read_stored_panorama(shard, viewpoint, DataDirectory(job.data)) is not None
        Image.new("RGB", (64, 64), "blue").save(image_path)
        assert read_stored_panorama(shard, viewpoint, DataDirectory(job.data)) is None
        image_path.unlink()
        assert read_stored_panorama(shard, viewpoint, DataDirectory(job.data)) is None


def test_importing_the_planner_and_every_source_loads_no_heavy_library():
    program = "import sys, gsvln.preprocess.job; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "gsvln.preprocess.sources.registry" in modules
    assert not {"torch", "numba", "ray"}.intersection(modules)
