"""`gsvln maps` reruns only the stages whose settings or inputs changed, and resumes with the stored settings."""

import json
import shutil
from dataclasses import asdict, replace

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gsvln.jobs.cli import ALL_COMMANDS, parse_command
from gsvln.preprocess import builder, stages
from gsvln.preprocess.cache_plan.tasks import MapBuildSpec
from gsvln.preprocess.config import PRESETS, MapConfig
from gsvln.preprocess.models import PretrainedModel
from gsvln.shared.errors import UserError
from gsvln.shared.files import compute_fingerprint
from gsvln.shared.records import TIERS, Tokens
from gsvln.shared.store import Shard
from tests.helpers.fakes import LIGHT_CONFIG, write_tiny_clip
from tests.helpers.map_job import ALL_STAGES
from tests.helpers.released_presets import BY_MASK

# The fingerprints of the Gaussians, tokens and objects under the `default` and `paper` presets of commit d3f9ac2.
RELEASED_FINGERPRINTS = {
    BY_MASK: ["e930c65754b56a55", "349cd9826df933f9", "d51dd86534f80d15"],
    PRESETS["paper"]: ["31d418edb6256ab2", "16dfa847bbee7f36", "da6932f9d1f9f2ae"],
}
THREE_STEP_CONFIG = replace(LIGHT_CONFIG, fit=replace(LIGHT_CONFIG.fit, steps=3))


def read_tier_arrays(shard_path, tier):
    with Shard(shard_path) as shard:
        records = [shard.read_record(TIERS[tier], viewpoint) for viewpoint in shard.viewpoints]
    return [array for record in records for array in vars(record).values()]


def make_tiny_encoder_config(encoder_directory):
    encoder_directory.mkdir()
    write_tiny_clip(encoder_directory, {}, {})
    return replace(LIGHT_CONFIG, clip=replace(LIGHT_CONFIG.clip, model=str(encoder_directory)))


def parse_map_config(*arguments):
    return parse_command([str(argument) for argument in arguments], ALL_COMMANDS).config


def raise_on_call(*_):
    pytest.fail("an up-to-date stage was run")


def test_a_new_encoder_skips_segmentation_and_optimization_and_reads_no_depth(job, tmp_path, monkeypatch, gsvln):
    config = make_tiny_encoder_config(tmp_path / "encoder")
    expected_gaussians = read_tier_arrays(job.shard, "gaussians")
    with pytest.raises(UserError, match=r"clip\.model: expected"):
        job.run_build(config=config)
    shutil.rmtree(job.scan / "undistorted_depth_images")
    monkeypatch.setattr(builder.LazyModels, "segmenter", property(raise_on_call))
    monkeypatch.setattr(builder, "optimize_gaussians", raise_on_call)
    assert job.run_build(rebuild=True, config=config) == {0: "embeddings tokens", 1: "embeddings tokens"}
    np.testing.assert_equal(read_tier_arrays(job.shard, "gaussians"), expected_gaussians)
    with Shard(job.shard) as shard:
        assert shard.tokens(job.viewpoints[0]).view_features.shape == (36, 16)
    assert gsvln("query", job.maps, "a wall")[0] == 0  # The shard records the encoder's path.
    assert json.loads(gsvln("info", job.maps, "--json")[1])["psnr"] > 15
    assert json.loads(gsvln("info", job.maps, "--json")[1])["coverage"] > 0.5


def test_new_fit_settings_load_no_model_and_match_a_build_from_scratch(job, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(PretrainedModel, "load", raise_on_call)
        assert job.run_build(rebuild=True, config=THREE_STEP_CONFIG) == {0: "gaussians tokens", 1: "gaussians tokens"}
    incremental_tokens = read_tier_arrays(job.shard, "tokens")
    job.shard.unlink()
    assert job.run_build(config=THREE_STEP_CONFIG) == {0: ALL_STAGES, 1: ALL_STAGES}
    np.testing.assert_equal(read_tier_arrays(job.shard, "tokens"), incremental_tokens)


@pytest.mark.parametrize(("group_by", "expected_stages"), [("object", ALL_STAGES), ("mask", "gaussians tokens")])
def test_changed_depth_invalidates_the_groups_only_if_they_use_depth(job, group_by, expected_stages):
    config = replace(LIGHT_CONFIG, group=replace(LIGHT_CONFIG.group, by=group_by))
    job.run_build(rebuild=True, config=config)
    shutil.copyfile(job.get_depth_path(0), job.get_depth_path(1))
    assert job.run_build(rebuild=True, config=config) == {1: expected_stages}


def test_a_new_pooling_version_needs_no_images_models_or_workers(job, tmp_path, monkeypatch, gsvln):
    job.run_build(rebuild=True, config=make_tiny_encoder_config(tmp_path / "encoder"))
    expected_tokens = read_tier_arrays(job.shard, "tokens")
    shutil.rmtree(job.scan)
    shutil.rmtree(tmp_path / "encoder")
    monkeypatch.setattr(PretrainedModel, "weights", property(raise_on_call))
    monkeypatch.setitem(stages.STAGES, Tokens.tier, replace(stages.STAGES[Tokens.tier], version=2))
    arguments = ["maps", "--data", job.data, "--out", job.maps]
    assert "algorithm: expected 1, got 2" in gsvln(*arguments)[2]
    assert "Viewpoints built now: 2" in gsvln(*arguments, "--rebuild")[2]
    assert "Viewpoints built now: 0" in gsvln(*arguments)[2]
    np.testing.assert_equal(read_tier_arrays(job.shard, "tokens"), expected_tokens)


def test_maps_of_an_earlier_algorithm_stay_complete_and_are_never_mixed_with_new_ones(job, monkeypatch):
    stage = stages.STAGES["embeddings"]
    monkeypatch.setitem(stages.STAGES, "embeddings", replace(stage, version=stage.version + 1))
    expected_bytes = job.shard.read_bytes()
    assert job.run_build() == {}
    assert job.shard.read_bytes() == expected_bytes

    job.shard.rename(job.maps / "other.h5")
    with pytest.raises(UserError, match=r"earlier gsvln.*--rebuild --scans all"):
        job.run_build()
    (job.maps / "other.h5").rename(job.shard)
    assert job.run_build(rebuild=True) == {0: "embeddings tokens", 1: "embeddings tokens"}


def test_stored_settings_are_the_defaults_and_flags_override_them(job):
    arguments = ["maps", "--out", job.maps]
    assert parse_map_config(*arguments) == LIGHT_CONFIG
    assert parse_map_config("doctor", "--maps", job.maps) == LIGHT_CONFIG
    assert parse_map_config(*arguments, "--fit.steps=3") == THREE_STEP_CONFIG
    assert parse_map_config(*arguments, "--preset", "default") == MapConfig()


def test_shards_with_mixed_settings_require_the_differing_flag(job, tmp_path):
    old_shard_path = shutil.copyfile(job.shard, tmp_path / "other.h5")
    job.run_build(rebuild=True, config=THREE_STEP_CONFIG)
    old_shard_path.rename(job.maps / "other.h5")  # Simulates an interrupted rebuild.
    with pytest.raises(UserError, match="not all built alike"):
        parse_map_config("maps", "--out", job.maps)
    assert parse_map_config("maps", "--out", job.maps, "--fit.steps=3").fit.steps == 3


def test_partial_shards_supply_the_stored_settings_if_no_shard_is_complete(job):
    job.shard.unlink()
    job.get_depth_path(1).unlink()
    with pytest.raises(UserError, match="incomplete"):
        job.run_build()
    assert parse_map_config("maps", f"--out={job.maps}") == LIGHT_CONFIG


def test_tokens_and_embeddings_store_their_common_arrays_once(finished):
    with h5py.File(finished.shard) as file:
        assert file["tokens/view_clip"] == file["embeddings/view_clip"]  # An HDF5 hard link.


@pytest.mark.parametrize("config", RELEASED_FINGERPRINTS)
def test_the_released_settings_keep_their_fingerprints(config):
    spec = MapBuildSpec.from_config(config)
    spec = replace(spec, all_settings=spec.all_settings | stages.select_versions({}))
    fingerprints = [compute_fingerprint(spec.get_tier_settings(tier)) for tier in ("gaussians", "tokens", "objects")]
    assert fingerprints == RELEASED_FINGERPRINTS[config]


def test_every_setting_enters_the_fingerprint_of_the_tokens():
    settings = stages.flatten_settings(asdict(MapConfig()))
    # A capture's convention varies by building, so it enters each viewpoint's input hashes instead.
    names = {name for name in settings if not name.startswith("capture.")}
    assert names <= stages.flatten_settings(stages.select_tier_settings(Tokens.tier, settings)).keys()


@given(st.sampled_from(list(PRESETS.values())), st.integers(0, 99), st.sampled_from(["matterport", "equirect"]))
def test_a_config_round_trips_through_the_settings_of_its_tokens(preset, step_count, source_name):
    config = replace(preset, fit=replace(preset.fit, steps=step_count), source=source_name)
    token_settings = stages.select_tier_settings(Tokens.tier, stages.get_recorded_settings(config))
    stored_settings = json.loads(json.dumps(token_settings))
    assert stages.build_config(stages.flatten_settings(stored_settings)) == config
