"""Writing and reading shards."""

import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gsvln.shared.errors import UserError
from gsvln.shared.geometry import normalize_vectors
from gsvln.shared.records import Gaussians
from gsvln.shared.store import Shard, TierData, write_shard
from gsvln.shared.store.directory import open_shards
from tests.helpers.synthetic import make_random_tokens


def make_random_gaussians(rng, gaussian_count):
    return Gaussians(
        means_m=rng.uniform(-8, 8, (gaussian_count, 3)),
        scales_m=rng.uniform(0.001, 0.3, (gaussian_count, 3)),
        rotations=normalize_vectors(rng.normal(size=(gaussian_count, 4))),
        opacities=rng.random(gaussian_count),
        colours=rng.random((gaussian_count, 3)),
        instance_ids=rng.integers(300, size=gaussian_count),
    )


def write_random_shard(path, instance_counts, settings=None):
    """Write one viewpoint per entry of `instance_counts`, and return a list of (viewpoint, gaussians, tokens)."""
    rng = np.random.default_rng(0)
    gaussians = [make_random_gaussians(rng, 40 * instance_count) for instance_count in instance_counts]
    tokens = [make_random_tokens(rng, instance_count, 8) for instance_count in instance_counts]
    viewpoints = [f"v{row}" for row in range(len(instance_counts))]
    tiers = [TierData(settings or {}, gaussians), TierData(settings or {}, tokens)]
    write_shard(path, path.stem, viewpoints, np.zeros((len(viewpoints), 3)), *tiers)
    return list(zip(viewpoints, gaussians, tokens, strict=True))


def assert_records_equal(actual, expected):
    for field in fields(actual):
        np.testing.assert_array_equal(getattr(actual, field.name), getattr(expected, field.name))


@given(st.lists(st.integers(0, 5), min_size=1, max_size=4))
def test_records_round_trip_up_to_quantization(tmp_path_factory, instance_counts):
    path = tmp_path_factory.mktemp("maps") / "scan.h5"
    rows = write_random_shard(path, instance_counts)
    with Shard(path) as shard:
        for viewpoint, gaussians, tokens in rows:
            assert_records_equal(shard.gaussians(viewpoint), gaussians.round_to_storage())
            assert_records_equal(shard.tokens(viewpoint), tokens.round_to_storage().round_to_storage())
            np.testing.assert_allclose(shard.gaussians(viewpoint).means_m, gaussians.means_m, atol=0.002)
            np.testing.assert_allclose(shard.gaussians(viewpoint).colours, gaussians.colours, atol=0.002)


def test_the_documented_h5py_reader_agrees_with_shard(tmp_path, monkeypatch):
    write_random_shard(tmp_path / "maps" / "17DRP5sb8fy.h5", [2, 3])
    page = (Path(__file__).parents[2] / "docs" / "shard-format.md").read_text()
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for block in page.split("```python")[1:3]:
        exec(block.split("```")[0], namespace)
    np.testing.assert_allclose(namespace["colours"], namespace["gaussians"].colours, atol=1e-6)
    np.testing.assert_array_equal(namespace["features"], namespace["tokens"].instance_features)


@given(st.integers(0, 997))
def test_a_flipped_bit_is_detected_or_has_no_effect(tmp_path_factory, position):
    path = tmp_path_factory.mktemp("maps") / "scan.h5"
    rows = write_random_shard(path, [30, 20])
    content = bytearray(path.read_bytes())
    content[position * len(content) // 998] ^= 0x10
    path.write_bytes(content)
    try:
        with Shard(path) as shard:
            for viewpoint, gaussians, tokens in rows:
                assert_records_equal(shard.gaussians(viewpoint), gaussians.round_to_storage())
                assert_records_equal(shard.tokens(viewpoint), tokens.round_to_storage())
            assert shard.scan == "scan"
            assert shard.read_settings("tokens") == {}
    except UserError as error:
        assert "scan.h5 is damaged" in str(error)


def test_a_newer_format_version_is_rejected(tmp_path):
    write_random_shard(tmp_path / "scan.h5", [1])
    with h5py.File(tmp_path / "scan.h5", "r+") as file:
        file.attrs["version"] = 2
    with pytest.raises(UserError, match="Upgrade gsvln"):
        Shard(tmp_path / "scan.h5")


def test_shards_with_different_settings_are_rejected(tmp_path):
    write_random_shard(tmp_path / "a.h5", [1], {"fit": {"steps": 15}})
    write_random_shard(tmp_path / "b.h5", [1], {"fit": {"steps": 40}})
    with pytest.raises(UserError, match=r"fit\.steps: expected 15, got 40"):
        list(open_shards(tmp_path, ["a", "b"], ["tokens"]))


def test_a_shard_that_is_open_in_h5py_can_be_read(tmp_path):
    [(viewpoint, _, tokens)] = write_random_shard(tmp_path / "scan.h5", [2])
    with h5py.File(tmp_path / "scan.h5") as file:
        with Shard(tmp_path / "scan.h5") as shard:
            assert_records_equal(shard.tokens(viewpoint), tokens.round_to_storage())
        assert file["tokens/offsets"][:].tolist() == [0, 2]


def test_a_shard_that_is_open_for_writing_is_not_reported_as_corrupt(tmp_path):
    write_random_shard(tmp_path / "scan.h5", [2])
    script = "import h5py, sys; file = h5py.File(sys.argv[1], 'r+'); print(flush=True); sys.stdin.read()"
    command = [sys.executable, "-c", script, tmp_path / "scan.h5"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        with pytest.raises(UserError, match="open for writing in another program"):
            Shard(tmp_path / "scan.h5")
