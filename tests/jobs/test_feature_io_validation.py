"""Importing and exporting small generated files, with no model."""

import base64
import errno
import resource
import shutil
import tracemalloc
from dataclasses import replace

import h5py
import numpy as np
import pytest

from gsvln import Maps, UserError
from gsvln.preprocess.feature_io.dtypes import infer_dtype
from gsvln.shared.data import DataDirectory
from gsvln.shared.files import read_json, write_json
from gsvln.shared.graph_io import write_graph
from gsvln.shared.graphs import Graph
from gsvln.shared.hdf5 import stream_hdf5
from gsvln.shared.object_coverage import validate_object_features
from gsvln.shared.records import Gaussians, Objects, Tokens
from gsvln.shared.store import TierData, write_shard
from tests.helpers.synthetic import make_random_tokens
from tests.jobs.test_crashes import resize_tmpfs, tmpfs  # noqa: F401

SCANS = ("flat", "loft")
VIEWPOINTS = ("p0", "p1", "p2", "p3")
KEYS = [f"{scan}_{viewpoint}" for scan in SCANS for viewpoint in VIEWPOINTS]
OBJECT_IDS = [3, 4, 5]
BOX = [280, 210, 80, 60]


def write_test_graph(directory, scan, viewpoints=VIEWPOINTS, height_m=0):
    poses = np.tile(np.eye(4), (len(viewpoints), 1, 1))
    poses[:, :3, 3] = [[int(viewpoint[1]), 0, height_m] for viewpoint in viewpoints]
    path = directory / "connectivity" / f"{scan}_connectivity.json"
    write_graph(path, Graph(scan, viewpoints, poses, ~np.eye(len(viewpoints), dtype=bool)))
    return path


def write_maps(maps, seed=0, object_ids=None):
    rng = np.random.default_rng(seed)
    for scan in SCANS:
        tiers = [TierData({}, [make_random_tokens(rng, 2, 8) for _ in VIEWPOINTS])]
        if object_ids is not None:
            count = len(object_ids)
            objects = Objects(np.array(object_ids), np.ones((count, 8)), np.ones((count, 3)), np.ones((count, 2)))
            tiers.append(TierData({}, [objects] * len(VIEWPOINTS)))
        write_shard(maps / f"{scan}.h5", scan, VIEWPOINTS, np.zeros((4, 3)), *tiers)
    return maps


def write_objects(path, ids_by_key, **attributes):
    """Write HAMT's layout. A row contains its index in `KEYS` plus a tenth of its row index."""
    with h5py.File(path, "w") as file:
        for key, ids in ids_by_key.items():
            file[key] = KEYS.index(key) + np.arange(len(ids))[:, None] / 10 + np.zeros(16)
            file[key].attrs.update({"obj_ids": ids, "bboxes": [BOX] * len(ids), "viewindexs": [15] * len(ids)})
            file[key].attrs.update(attributes)
    return path


def read_objects(maps, scan, viewpoint):
    with Maps(maps).shard(scan) as shard:
        return shard.objects(viewpoint)


@pytest.fixture
def data(tmp_path):
    for scan in SCANS:
        write_test_graph(tmp_path / "data", scan)
    entries = {str(object_id): {"visible_pos": [15], "bbox2d": [BOX]} for object_id in OBJECT_IDS}
    write_json(tmp_path / "data/annotations/BBoxes.json", dict.fromkeys(KEYS, entries))
    return tmp_path / "data"


@pytest.fixture
def views(tmp_path):
    with h5py.File(tmp_path / "views.hdf5", "w") as file:
        for index, key in enumerate(KEYS):
            file[key] = np.full((36, 16), index)
    return tmp_path / "views.hdf5"


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def run_import(gsvln, data, output_directory):
    return lambda file, *flags: gsvln("import", file, "--data", data, "--out", output_directory, *flags)


def test_joined_shards_follow_rebuilt_maps_and_objects(run_import, views, data, output_directory, tmp_path):
    write_test_graph(data, "loft", VIEWPOINTS[::-1])
    maps = tmp_path / "maps"
    for seed, object_ids in ((0, None), (1, None), (1, [3]), (1, [3, 4]), (1, None)):
        write_maps(maps, seed, object_ids)
        assert run_import(views, "--with-maps", maps)[0] == 0
        with Maps(output_directory).shard("loft") as shard:
            assert (shard.tokens("p1").view_features == Maps(maps).tokens("loft", "p1").view_features).all()
            assert (shard.tokens("p1").view_clip == KEYS.index("loft_p1")).all()
            assert (shard.objects("p1").ids.tolist() if "objects" in shard.tiers else None) == object_ids
        inode = (output_directory / "loft.h5").stat().st_ino
        assert run_import(views, "--with-maps", maps)[0] == 0
        assert (output_directory / "loft.h5").stat().st_ino == inode


def test_imported_objects_survive_a_rebuild_of_the_maps(run_import, views, output_directory, tmp_path):
    run_import(views, "--with-maps", write_maps(tmp_path / "maps"))
    run_import(write_objects(tmp_path / "objects", dict.fromkeys(KEYS, OBJECT_IDS)))
    assert run_import(views, "--with-maps", write_maps(tmp_path / "maps", 1, [3]))[0] == 0
    assert read_objects(output_directory, "flat", "p0").ids.tolist() == OBJECT_IDS


def test_imported_shards_follow_the_graph(run_import, views, data, output_directory, tmp_path):
    objects = write_objects(tmp_path / "objects", dict.fromkeys(KEYS, OBJECT_IDS))
    run_import(views)
    write_test_graph(data, "flat", VIEWPOINTS[::-1])
    assert run_import(objects)[0] == 0
    assert read_objects(output_directory, "flat", "p3").features[0, 0] == 3

    write_test_graph(data, "flat", ("p3", "p1"), height_m=2)
    assert "Import the views again" in run_import(objects)[2]
    assert run_import(views)[0] == 0
    with Maps(output_directory).shard("flat") as shard:
        assert shard.positions_m.tolist() == [[3, 0, 2], [1, 0, 2]]
        assert shard.objects("p3").features[0, 0] == 3

    write_test_graph(data, "flat")
    assert "Import the objects again" in run_import(views)[2]


@pytest.mark.parametrize("command", ["export", "import"])
def test_a_custom_graph_is_copied_until_the_copy_is_edited(command, gsvln, views, output_directory, tmp_path):
    maps = write_maps(tmp_path / "maps")
    arguments = [maps, "--format=tokens"] if command == "export" else [views, "--with-maps", maps, "--data", maps]
    arguments += ["--out", output_directory, "--overwrite"]
    copy = output_directory / "connectivity/flat_connectivity.json"
    for height_m in (0, 1):
        source = write_test_graph(maps, "flat", height_m=height_m)
        assert gsvln(command, *arguments)[0] == 0
        assert copy.read_bytes() == source.read_bytes()
    edited_content = write_test_graph(output_directory, "flat", height_m=5).read_bytes()
    write_test_graph(maps, "flat", height_m=2)
    assert f"{copy} was edited" in gsvln(command, *arguments)[2]
    assert copy.read_bytes() == edited_content


@pytest.mark.parametrize(
    ("loft_ids", "reason"),
    [
        ([], "no object has features"),
        ([[1003, 1004, 1005]] * 4, "0 of 12 object ids match"),
        ([[4, 5, 6]] * 4, "the object ids are offset by +1"),
        ([OBJECT_IDS], "1 of the 4 viewpoints"),
    ],
)
def test_objects_that_do_not_match_the_boxes_are_refused(
    loft_ids, reason, run_import, views, output_directory, tmp_path
):
    run_import(views)
    ids_by_key = dict.fromkeys(KEYS[:4], OBJECT_IDS) | dict(zip(KEYS[4:], loft_ids, strict=False))
    status, _, messages = run_import(write_objects(tmp_path / "objects", ids_by_key))
    assert status == 1
    assert f"loft ({reason}" in messages
    assert "--scans flat" in messages
    with Maps(output_directory).shard("flat") as shard:
        assert shard.tiers == ["tokens"]
    assert run_import(tmp_path / "objects", "--scans", "flat")[0] == 0


def test_objects_imported_without_boxes_are_checked_before_use(run_import, views, data, output_directory, tmp_path):
    run_import(views)
    boxes = read_json(data / "annotations/BBoxes.json")
    shutil.rmtree(data / "annotations")
    assert "loft (no object" in run_import(write_objects(tmp_path / "objects", dict.fromkeys(KEYS[:4], OBJECT_IDS)))[2]
    ids_by_key = dict.fromkeys(KEYS[:4], OBJECT_IDS) | {key: [9] for key in KEYS[4:]}
    assert run_import(write_objects(tmp_path / "objects", ids_by_key))[0] == 0
    write_json(data / "annotations/BBoxes.json", boxes)
    validate_object_features(output_directory, DataDirectory(data), ["flat"])
    with pytest.raises(UserError, match=r"loft \(0 of 4 .*gsvln import"):
        validate_object_features(output_directory, DataDirectory(data), SCANS)


def test_a_subset_of_the_objects_is_imported_with_a_warning(run_import, views, tmp_path):
    run_import(views)
    status, _, messages = run_import(write_objects(tmp_path / "objects", {key: [4] for key in KEYS}))
    assert status == 0
    assert "no features for 16 boxed object(s)" in messages


def test_hamt_objects_take_their_direction_from_the_largest_box(run_import, views, output_directory, tmp_path):
    run_import(views)
    boxes = [[0, 0, 10, 10], [0, 0, 640, 480], BOX]
    path = write_objects(
        tmp_path / "objects", {key: ["4", "3", "4"] for key in KEYS}, bboxes=boxes, viewindexs=[0, 24, 15]
    )
    assert run_import(path)[0] == 0
    objects = read_objects(output_directory, "flat", "p0")
    assert objects.ids.tolist() == [3, 4]
    assert objects.features[:, 0] == pytest.approx([0.1, 0.2], abs=1e-3)
    # View 24 faces +y at an elevation of 30°, and view 15 faces +x.
    assert objects.directions == pytest.approx(np.array([[0, 0.866, 0.5], [1, 0, 0]]), abs=1e-3)
    assert objects.sizes[0, 1] == pytest.approx(np.pi / 3, abs=1e-3)


@pytest.mark.parametrize(
    ("attributes", "cause"),
    [
        ({"bboxes": [[400, 300, 500, 400]] * 3}, "x, y, width and height"),
        ({"bboxes": [[0.1, 0.2, 0.3, 0.4]] * 3}, "x, y, width and height"),
        ({"viewindexs": [0, 1, 36]}, "view outside 0 to 35"),
    ],
)
def test_invalid_hamt_boxes_are_refused(attributes, cause, run_import, views, tmp_path):
    run_import(views)
    assert cause in run_import(write_objects(tmp_path / "objects", dict.fromkeys(KEYS, OBJECT_IDS), **attributes))[2]


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("computed_dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("scale", [0.001, 0.03, 1, 30])
def test_the_dtype_of_dense_sparse_and_integer_features_is_inferred(dtype, computed_dtype, scale):
    rng = np.random.default_rng(0)
    dense = rng.normal(rng.normal(size=512), 1, (36, 512))
    for values in (dense, np.maximum(dense - 2, 0), np.round(9 * dense), rng.random(dense.shape)):
        assert infer_dtype((scale * values).astype(computed_dtype).astype(dtype).tobytes()) == dtype


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_narrow_sparse_features_are_never_given_a_wrong_dtype(dtype):
    rng = np.random.default_rng(0)
    for _ in range(50):
        values = np.maximum(rng.normal(rng.normal(size=32), 1, (36, 32)) - 1.5, 0)
        assert infer_dtype(values.astype(dtype).tobytes()) in (dtype, None)


def write_tsv(path, values):
    lines = ["\t".join([*key.split("_"), "640", "480", "60", base64.b64encode(values).decode()]) for key in KEYS]
    path.write_text("\n".join(lines))
    return path


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_a_tsv_of_any_float_type_is_read(dtype, run_import, output_directory, tmp_path):
    values = np.random.default_rng(0).normal(0, 0.05, (36, 128)).astype(dtype)
    assert run_import(write_tsv(tmp_path / "views.tsv", values))[0] == 0
    assert np.array_equal(Maps(output_directory).tokens("loft", "p2").view_clip, values.astype(np.float16))


def test_an_ambiguous_tsv_needs_the_dtype_flag(run_import, output_directory, tmp_path):
    values = np.tile(np.float32([100, 1]), (36, 8))
    assert "--dtype" in run_import(write_tsv(tmp_path / "views.tsv", values))[2]
    assert run_import(tmp_path / "views.tsv", "--dtype=float32")[0] == 0
    assert np.array_equal(Maps(output_directory).tokens("loft", "p2").view_clip, values)


@pytest.mark.parametrize(
    "flags", [[], ["--viewpoint=p0"], ["--objects"], ["--format=features", "--columns", "2d", "geometry"]]
)
def test_an_export_of_no_geometry_is_refused(flags, gsvln, output_directory, tmp_path):
    settings = {"no_depth": True}
    gaussians = Gaussians(*(np.zeros((0, *shape)) for shape in ((3,), (3,), (4,), (), (3,), ())))
    tokens = replace(Tokens.from_view_features(np.ones((36, 8))), view_features=np.ones((36, 8)))
    tiers = [TierData(settings, [gaussians]), TierData(settings, [tokens])]
    write_shard(tmp_path / "maps/flat.h5", "flat", ["p0"], np.zeros((1, 3)), *tiers)
    status, _, messages = gsvln("export", tmp_path / "maps", "--out", output_directory / "file", *flags)
    assert status == 1
    assert "--no-depth" in messages
    assert list(output_directory.glob("*")) == []


def test_exporting_features_loads_one_scan_in_memory(gsvln, tmp_path):
    tokens = TierData({}, [Tokens.from_view_features(np.ones((36, 2048)))] * 4)
    for index in range(20):
        write_shard(tmp_path / f"maps/s{index}.h5", f"s{index}", VIEWPOINTS, np.zeros((4, 3)), tokens)
    arguments = ["export", tmp_path / "maps", "--format=features", "--out", tmp_path / "views", "--overwrite"]
    gsvln(*arguments)  # Import the modules before tracing.
    tracemalloc.start()
    status = gsvln(*arguments)[0]
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert status == 0
    assert peak_bytes < (tmp_path / "views").stat().st_size / 4


def test_exporting_features_to_a_full_disk_leaves_no_file(gsvln, tmpfs, tmp_path):  # noqa: F811
    resize_tmpfs(tmpfs, "8k")
    status, _, messages = gsvln("export", write_maps(tmp_path / "maps"), "--format=features", "--out", tmpfs / "out")
    assert status == 1
    assert "not enough disk space" in messages
    assert list(tmpfs.iterdir()) == []


@pytest.mark.parametrize("fraction", [0, 0.01, 0.5, 0.9999])
def test_a_write_error_at_any_offset_keeps_the_previous_file(fraction, tmp_path):
    datasets = [(str(index), np.full(index, index)) for index in range(300)]
    stream_hdf5(tmp_path / "file", datasets, {})
    content = (tmp_path / "file").read_bytes()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (int(fraction * len(content)), limits[1]))
    try:
        with pytest.raises(OSError, match=f"Errno {errno.EFBIG}"):
            stream_hdf5(tmp_path / "file", datasets, {})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [content]
