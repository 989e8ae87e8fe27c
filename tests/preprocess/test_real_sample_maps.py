"""Map quality of the presets on real viewpoints, measured on the stored shards."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from gsvln.jobs.api import Maps
from gsvln.preprocess.cache_plan.tasks import MapBuildSpec
from gsvln.preprocess.cameras import Cameras
from gsvln.preprocess.config import PRESETS
from gsvln.preprocess.job import build_maps
from gsvln.preprocess.sources.calibration import read_calibration
from gsvln.preprocess.sources.images import decode_depth
from gsvln.preprocess.sources.matterport_source import MatterportSource
from gsvln.preprocess.sources.stitch import stitch_depth
from gsvln.preprocess.worker import MapWorker
from gsvln.shared import geometry
from gsvln.shared.data import DataDirectory
from gsvln.shared.files import read_json
from gsvln.shared.records import SCENE_GEOMETRY
from gsvln.shared.store import Shard
from tests.helpers.samples import hits_any_box, measure_novel_view, read_sample_graph, read_sample_panorama

CPU = torch.device("cpu")


@pytest.fixture(scope="module", params=["fast", pytest.param("default", marks=pytest.mark.slow)])
def worker(request):
    return MapWorker(MapBuildSpec.from_config(PRESETS[request.param]), "cpu", 2)


@pytest.fixture(scope="module")
def living_room(samples, worker, tmp_path_factory):
    data = DataDirectory(samples / "living-room-raw", annotations_dir=samples / "vln" / "annotations")
    maps = tmp_path_factory.mktemp("maps")
    build_maps(data, data.scan_ids, worker.spec, maps, lambda tasks, _: worker.run_tasks(tasks))
    with Shard(maps / f"{data.scan_ids[0]}.h5") as shard:
        yield shard


@pytest.mark.parametrize("layout", ["raw", "prepared"])
def test_the_36_views_agree_with_mattersims(samples, layout):
    def read_reference_views(name):
        pixels = np.asarray(Image.open(samples / "mattersim" / f"living-room-{name}.png"), dtype=float)
        return pixels.reshape(3, 96, 12, 128, -1).transpose(0, 2, 4, 1, 3).reshape(36, -1, 96, 128)

    panorama = read_sample_panorama(samples / f"living-room-{layout}")
    views = Cameras.from_fov(geometry.WORLD_FROM_VIEWS, geometry.VIEW_TAN_HALF_HEIGHT, 640, 480, CPU)
    assert (
        np.abs(255 * F.avg_pool2d(panorama.sample_colours(views), 5).numpy() - read_reference_views("views")).mean() < 4
    )
    depths = panorama.sample_depths_m(views)[:, None, 2::5, 2::5].numpy()
    assert np.nanmedian(np.abs(depths - read_reference_views("depth") / 4000)) < 0.064


def test_the_raw_depth_rings_agree_where_they_overlap(samples):
    """Reading `cy` from the top puts the middle and lower rings 5.6 cm apart."""
    graph = read_sample_graph(samples / "living-room-raw")
    files = MatterportSource(DataDirectory(samples / "living-room-raw")).list_files(graph.scan)
    frames = read_calibration(files, graph.viewpoints[0], graph.positions_m[0])
    depths = [(frame, decode_depth(files, name, files.read_bytes(name))) for name, frame in frames.items()]
    upper, middle, lower = (
        stitch_depth(depths[start : start + 6], graph.world_from_camera[0], 256) for start in (0, 6, 12)
    )
    assert np.nanmedian(np.abs(upper - middle)) < 0.02
    assert np.nanmedian(np.abs(lower - middle)) < 0.02


def test_the_living_rooms_map_meets_its_size_psnr_and_floor_height_targets(living_room):
    [viewpoint] = living_room.viewpoints
    tokens = living_room.tokens(viewpoint)
    assert len(living_room.gaussians(viewpoint).means_m) <= 25_000
    assert living_room.path.stat().st_size <= 800_000
    assert sum(array.nbytes for array in tokens.encode().values()) <= 330_000
    assert tokens.scene_geometry[SCENE_GEOMETRY.index("floor_m")] == pytest.approx(-1.38, abs=0.05)
    assert living_room.read_notes("gaussians")[0]["psnr"] > 35


def test_queries_find_the_living_rooms_furniture(samples, living_room):
    panorama = read_sample_panorama(samples / "living-room-raw")
    maps = Maps(living_room.path.parent)
    hit_count = 0
    for text, boxes in read_json(samples / "living-room-queries.json").items():
        [match] = maps.query(text, top=1)
        hit_count += hits_any_box(panorama, match.position - living_room.positions_m[0], boxes)
    assert hit_count >= 12
    assert maps.query("a chair")[0].good
    assert not maps.query("an elephant")[0].good


def test_reveries_boxes_point_at_the_right_furniture(samples, living_room, worker):
    objects = living_room.objects(living_room.viewpoints[0])
    panorama = read_sample_panorama(samples / "living-room-raw")
    boxes = read_json(samples / "living-room-queries.json")
    expected = {499: "a red armchair", 527: "a leather sofa", 543: "a round table", 508: "a cushion"}
    rows = [objects.ids.tolist().index(object_id) for object_id in expected]
    for row, text in zip(rows, expected.values(), strict=True):
        assert hits_any_box(panorama, objects.directions[row], boxes[text])
    text_features = worker.models.encoder.embed_texts(list(expected.values())[:3]).numpy()
    assert (objects.features[rows[:3]] @ text_features.T).argmax(1).tolist() == [0, 1, 2]


def test_the_bedrooms_map_renders_accurate_depth_from_neighbouring_viewpoints(samples, worker):
    [viewpoint_map] = worker.builder.build_maps([read_sample_panorama(samples / "bedroom", 1)])
    positions_m = read_sample_graph(samples / "bedroom").positions_m
    for node in (0, 2):
        panorama = read_sample_panorama(samples / "bedroom", node)
        metrics = measure_novel_view(viewpoint_map, panorama, tuple(positions_m[node] - positions_m[1]))
        assert metrics["depth_error_m"] < 0.03
