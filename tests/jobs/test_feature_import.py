"""Importing feature files for the synthetic houses, and training on them."""

import base64
import json
import shutil
from functools import partial

import h5py
import numpy as np
import pytest

from gsvln import Maps
from gsvln.navigator.runs.checkpoints import read_checkpoint
from gsvln.shared import geometry
from gsvln.shared.boxes import BoxAnnotations
from gsvln.shared.files import read_json

FEATURE_DIM = 128
TSV_HEADER = "\ufeffscanId\tviewpointId\timage_w\timage_h\tvfov\tfeatures\n"


@pytest.fixture(scope="module")
def features(houses):
    """Random view features by key, followed by 1,000 class logits as in DUET's files."""
    rng = np.random.default_rng(0)
    keys = [f"{scan}_{viewpoint}" for scan in houses.scan_ids for viewpoint in houses.graph(scan).viewpoints]
    return {key: rng.normal(0, 3, (36, FEATURE_DIM + 1000)).astype(np.float32) for key in keys}


@pytest.fixture
def run_import(houses, gsvln, tmp_path):
    return lambda file, *flags: gsvln("import", file, "--data", houses.data, "--out", tmp_path / "maps", *flags)


def write_hdf5(path, features):
    with h5py.File(path, "w") as file:
        for key, values in features.items():
            file.create_dataset(key, data=values, dtype="float")
    return path


def write_tsv(path, features, header="", line_ending="\r\n", value_template="{}"):
    lines = []
    for key, values in reversed(features.items()):
        encoded_values = base64.b64encode(values[:, :FEATURE_DIM].copy()).decode()
        lines.append("\t".join([*key.split("_"), "640", "480", "60", value_template.format(encoded_values)]))
    path.write_bytes((header + line_ending.join(lines)).encode())
    return path


def write_duet_objects(path, houses, keys):
    """Write 256 features and 1,000 logits per annotated object, and return the object ids by key."""
    boxes = BoxAnnotations(houses)
    ids_by_key = {}
    with h5py.File(path, "w") as file:
        for key in keys:
            ids = sorted({box.object_id for box in boxes.read_boxes(*key.split("_"))})
            if ids:
                file[key] = np.random.default_rng(0).normal(size=(len(ids), 1256))
                file[key].attrs["obj_ids"] = list(map(str, ids))
                file[key].attrs["directions"] = [[np.pi / 2, 0]] * len(ids)
                file[key].attrs["sizes"] = [[640, 480]] * len(ids)
                ids_by_key[key] = ids
    return ids_by_key


@pytest.mark.parametrize(
    "write", [write_hdf5, write_tsv, partial(write_tsv, header=TSV_HEADER, line_ending="\n\n", value_template="b'{}'")]
)
def test_import_and_export_round_trip_at_float16_precision(write, features, run_import, gsvln, tmp_path):
    assert run_import(write(tmp_path / "in", features))[0] == 0
    assert gsvln("export", tmp_path / "maps", "--format=features", "--out", tmp_path / "out.hdf5")[0] == 0
    with h5py.File(tmp_path / "out.hdf5") as file:
        assert file.keys() == features.keys()
        for key, values in features.items():
            assert (file[key][:] == values[:, :FEATURE_DIM].astype(np.float16)).all()


@pytest.mark.parametrize("write", [write_hdf5, write_tsv])
def test_an_invalid_file_is_reported_and_nothing_is_written(write, features, run_import, tmp_path):
    *_, key = features
    incomplete = {name: values for name, values in features.items() if name != key}
    wrong_shape = incomplete | {key: features[key][:12]}
    for invalid_features, expected_text in ((incomplete, "--scans house0"), (wrong_shape, key)):
        status, _, messages = run_import(write(tmp_path / "in", invalid_features))
        assert status == 1
        assert key in messages
        assert expected_text in messages

    path = write(tmp_path / "in", features)
    path.write_bytes(path.read_bytes()[:-1001])
    status, _, messages = run_import(path)
    assert status == 1
    assert str(path) in messages
    assert "truncated" in messages
    assert not (tmp_path / "maps").exists()
    assert f"{key} has NaN" in run_import(write(tmp_path / "in", incomplete | {key: features[key] * np.nan}))[2]


def test_an_import_needs_overwrite_and_never_replaces_built_maps(
    features, run_import, noise_maps, gsvln, houses, tmp_path
):
    path = write_hdf5(tmp_path / "in", features)
    assert run_import(path)[0] == 0
    assert run_import(path)[0] == 0
    assert "--overwrite" in run_import(path, "--width=64")[2]
    assert run_import(path, "--width=64", "--overwrite")[0] == 0
    built_maps = shutil.copytree(noise_maps, tmp_path / "built")
    assert "was not imported" in gsvln("import", path, "--data", houses.data, "--out", built_maps, "--overwrite")[2]
    assert "imported view features and no map" in gsvln("query", tmp_path / "maps", "a sofa")[2]


def test_views_and_objects_of_different_dimensions_train_the_no_map_agent(
    features, houses, run_import, command, gsvln, tmp_path
):
    ids_by_key = write_duet_objects(tmp_path / "objects", houses, features)
    assert "Import the views" in run_import(tmp_path / "objects")[2]
    run_import(write_hdf5(tmp_path / "in", features))
    train_reverie = command(tmp_path / "run", "--maps", tmp_path / "maps", "--task=reverie", "--budget.steps=2")
    assert "`gsvln import`" in gsvln(*train_reverie)[2]

    train_r2r = command(tmp_path / "r2r", "--maps", tmp_path / "maps")
    assert gsvln(*train_r2r, "--budget.steps=2")[0] == 0
    assert run_import(tmp_path / "objects")[0] == 0
    assert gsvln(*train_r2r, "--budget.steps=3")[0] == 0  # R2R does not read the objects, so it resumes.

    assert run_import(tmp_path / "in", "--overwrite")[0] == 0  # Only the views are replaced.
    key, expected_ids = ids_by_key.popitem()
    scan, viewpoint = key.split("_")
    with Maps(tmp_path / "maps").shard(scan) as shard:
        objects = shard.objects(viewpoint)
    assert objects.ids.tolist() == expected_ids
    assert objects.features.shape[1] == 256
    assert objects.directions[0] == pytest.approx([1, 0, 0], abs=1e-3)
    assert objects.sizes[0, 1] == pytest.approx(2 * geometry.VIEW_STEP, abs=1e-3)

    status, _, messages = gsvln(*train_reverie)
    assert status == 0
    assert "no-map agent" in messages
    assert read_json(tmp_path / "run/run.json")["settings"]["model"]["levels"] == []
    assert "rgs" in json.loads(gsvln("eval", "--run", tmp_path / "run", "--json")[1])


def test_exported_and_reimported_views_train_identical_weights(house_maps, run_import, command, gsvln, tmp_path):
    gsvln("export", house_maps, "--format=features", "--out", tmp_path / "views")
    assert run_import(tmp_path / "views")[0] == 0
    for name, maps in (("original", house_maps), ("reimported", tmp_path / "maps")):
        assert gsvln(*command(tmp_path / name, "--maps", maps, "--budget.steps=4", "--model.levels"))[0] == 0
    original_weights = read_checkpoint(tmp_path / "original/last.safetensors", "policy.")
    reimported_weights = read_checkpoint(tmp_path / "reimported/last.safetensors", "policy.")
    assert original_weights["sightings.views.vectors"].any()
    assert all(original_weights[name].equal(reimported_weights[name]) for name in original_weights)


def test_imported_views_join_the_map_levels_and_are_not_matched_to_words(
    features, house_maps, run_import, command, gsvln, tmp_path
):
    assert run_import(write_hdf5(tmp_path / "in", features), "--with-maps", house_maps)[0] == 0
    key = next(iter(features))
    scan, viewpoint = key.split("_")
    original_maps = Maps(house_maps)
    joined_maps = Maps(tmp_path / "maps")
    joined_tokens = joined_maps.tokens(scan, viewpoint)
    assert (joined_tokens.view_clip == features[key][:, :FEATURE_DIM].astype(np.float16)).all()
    assert (joined_tokens.instance_features == original_maps.tokens(scan, viewpoint).instance_features).all()
    assert np.array_equal(joined_maps.scores("a bed", scan), original_maps.scores("a bed", scan))

    assert gsvln(*command(tmp_path / "run", "--maps", tmp_path / "maps", "--budget.steps=2"))[0] == 0
    weights = read_checkpoint(tmp_path / "run/last.safetensors", "policy.")
    assert weights["sightings.instances.vectors"].any()
    assert not weights["sightings.views.vectors"].any()
    assert "imported" in gsvln("eval", "--run", tmp_path / "run", "--maps", house_maps)[2]
