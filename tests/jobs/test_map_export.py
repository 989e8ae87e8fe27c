"""Exporting maps as .ply files, token-only shards and view features."""

import shutil

import h5py
import numpy as np
import pytest
from plyfile import PlyData
from scipy.spatial import KDTree

from gsvln import Maps
from gsvln.preprocess.visualization.scene import read_world_gaussians
from gsvln.shared.store import TierData, write_shard


def read_properties(path, *names):
    return np.column_stack([PlyData.read(path)["vertex"][name] for name in names])


def test_an_independent_reader_recovers_the_gaussians_from_a_ply(house_maps, gsvln, tmp_path):
    maps = Maps(house_maps)
    path = tmp_path / "viewpoint.ply"
    (first_viewpoint, _), (viewpoint, position_m), *_ = maps.viewpoints("house1").items()
    assert gsvln("export", house_maps, "--viewpoint", viewpoint, "--out", path)[0] == 0
    expected = maps.gaussians("house1", viewpoint)
    instance_offset = len(maps.tokens("house1", first_viewpoint).instance_features)
    colours = 0.5 + read_properties(path, "f_dc_0", "f_dc_1", "f_dc_2") / (2 * np.sqrt(np.pi))
    assert colours == pytest.approx(expected.colours, abs=1e-4)
    assert read_properties(path, "x", "y", "z") == pytest.approx(expected.means_m + position_m, abs=1e-4)
    assert np.exp(read_properties(path, "scale_0", "scale_1", "scale_2")) == pytest.approx(expected.scales_m, abs=1e-5)
    assert 1 / (1 + np.exp(-read_properties(path, "opacity")[:, 0])) == pytest.approx(expected.opacities, abs=2e-4)
    assert read_properties(path, "rot_0", "rot_1", "rot_2", "rot_3") == pytest.approx(expected.rotations, abs=0.02)
    assert (read_properties(path, "instance_id")[:, 0] == expected.instance_ids + instance_offset).all()


def test_a_merged_scan_drops_duplicates_and_covers_every_surface(house_maps, gsvln, tmp_path):
    assert gsvln("export", house_maps, "--scan=house0", "--out", tmp_path / "scan.ply")[0] == 0
    with Maps(house_maps).shard("house0") as shard:
        all_means_m = np.concatenate([read_world_gaussians(shard, viewpoint).means_m for viewpoint in shard.viewpoints])
    merged_means_m = read_properties(tmp_path / "scan.ply", "x", "y", "z")
    assert len(merged_means_m) < 0.9 * len(all_means_m)
    assert KDTree(merged_means_m).query(all_means_m)[0].max() < 0.35


def test_token_only_shards_give_the_same_metrics(house_maps, mapped_run, gsvln, tmp_path):
    assert gsvln("export", house_maps, "--format=tokens", "--out", tmp_path)[0] == 0
    with Maps(tmp_path).shard("house0") as shard:
        assert shard.tiers == ["tokens", "objects"]
    output = gsvln("eval", "--run", mapped_run, "--maps", tmp_path)[1]
    assert output != ""
    assert output == gsvln("eval", "--run", mapped_run)[1]


def test_view_features_are_keyed_by_scan_and_viewpoint(house_maps, gsvln, tmp_path):
    maps = Maps(house_maps)
    assert gsvln("export", house_maps, "--format=features", "--out", tmp_path / "views.hdf5")[0] == 0
    keys = [(scan, viewpoint) for scan in maps.scans for viewpoint in maps.viewpoints(scan)]
    with h5py.File(tmp_path / "views.hdf5") as file:
        assert sorted(file) == sorted(map("_".join, keys))
        assert (file["_".join(keys[-1])][:] == maps.tokens(*keys[-1]).view_clip).all()


def test_the_view_level_is_concatenated_to_the_2d_features_without_nan(house_maps, gsvln, tmp_path):
    gsvln("export", house_maps, "--format=features", "--out", tmp_path / "all", "--columns", "2d", "map", "geometry")
    maps = Maps(house_maps)
    with h5py.File(tmp_path / "all") as file:
        for viewpoint in maps.viewpoints("house0"):
            tokens = maps.tokens("house0", viewpoint)
            expected = np.hstack([tokens.view_clip, tokens.view_features, np.nan_to_num(tokens.view_geometry)])
            assert (file[f"house0_{viewpoint}"][:] == expected).all()


def test_an_export_needs_overwrite_and_never_replaces_the_maps(house_maps, gsvln, tmp_path):
    (tmp_path / "existing").write_text("original")
    assert "--overwrite" in gsvln("export", house_maps, "--format=features", "--out", tmp_path / "existing")[2]
    assert "inside the maps" in gsvln("export", house_maps, "--format=tokens", "--out", house_maps, "--overwrite")[2]
    assert "--scan" in gsvln("export", house_maps, "--out", tmp_path / "scan.ply")[2]
    assert [path.read_text() for path in tmp_path.iterdir()] == ["original"]


def test_exporting_a_renamed_shard_overwrites_nothing(house_maps, gsvln, tmp_path):
    for name in ("maps/house1-old.h5", "out/house1.h5"):
        (tmp_path / name).parent.mkdir()
        shutil.copyfile(house_maps / "house1.h5", tmp_path / name)
    status, _, messages = gsvln("export", tmp_path / "maps", "--format=tokens", "--out", tmp_path / "out")
    assert status == 1
    assert "house1-old.h5 contains the scan house1" in messages
    assert (tmp_path / "out/house1.h5").read_bytes() == (house_maps / "house1.h5").read_bytes()


def test_an_export_does_not_overwrite_its_input_through_a_symlink(house_maps, gsvln, tmp_path):
    shard_path = shutil.copyfile(house_maps / "house1.h5", tmp_path / "house1.h5")
    (tmp_path / "links").mkdir()
    (tmp_path / "links/house1.h5").symlink_to(shard_path)
    for file_format, output_path in (("tokens", tmp_path), ("features", shard_path), ("ply", shard_path)):
        messages = gsvln("export", tmp_path / "links", "--format", file_format, "--out", output_path, "--overwrite")[2]
        assert "through a link" in messages
    assert shard_path.read_bytes() == (house_maps / "house1.h5").read_bytes()


def test_a_ply_keeps_its_precision_in_survey_coordinates(house_maps, gsvln, tmp_path):
    maps = Maps(house_maps)
    position_m = np.array([500_000.1, 5_400_000.3, 30.2])
    viewpoint = next(iter(maps.viewpoints("house1")))
    gaussians = maps.gaussians("house1", viewpoint)
    tiers = [TierData({}, [gaussians]), TierData({}, [maps.tokens("house1", viewpoint)])]
    write_shard(tmp_path / "maps/far.h5", "far", ["0"], position_m[None], *tiers)
    assert "Add [500000.0, 5400000.0, 0.0]" in gsvln("export", tmp_path / "maps", "--out", tmp_path / "far.ply")[2]
    origin_m = np.array(PlyData.read(tmp_path / "far.ply").comments[0].split()[1:], float)
    world_means_m = read_properties(tmp_path / "far.ply", "x", "y", "z") + origin_m
    assert np.abs(world_means_m - gaussians.means_m - position_m).max() < 1e-4
