"""`TokenDataset`, with the built-in levels and with levels added as in docs/extending.md."""

from dataclasses import dataclass

import numpy as np
import pytest
from torch.utils.data import DataLoader

from gsvln import Maps, TokenDataset, UserError
from gsvln.shared.pooling import compute_pooling_weights
from gsvln.shared.records import Gaussians, Semantics, Tokens
from gsvln.shared.records.base import stored
from gsvln.shared.records.tokens import LEVELS, InstanceTokens, LevelTokens, Views2d
from gsvln.shared.store import TierData, write_shard

INSTANCE_RANGES_M = {"a": [1, 3, 1.5], "b": [4, 5], "c": [2.5, 0.5, 6, 7]}
NEAR_ROWS = {"a": [0, 2], "b": [], "c": [1]}


@dataclass(frozen=True)
class NearTokens(LevelTokens):
    """The instances within 2 m: a level with separate offsets, and a field that is not named after it."""

    nearby_vectors: np.ndarray = stored("f2", offsets="near_offsets", embedding=True, optional=True)

    @staticmethod
    def pool(scene):
        ranges_m = np.linalg.norm(InstanceTokens.pool(scene).instance_centres_m, axis=1)
        return NearTokens(nearby_vectors=scene.semantics.features[ranges_m < 2])


@dataclass(frozen=True)
class CountTokens(LevelTokens):
    """A level with one scalar per viewpoint."""

    instance_count: np.ndarray = stored("i4", optional=True)

    @staticmethod
    def pool(scene):
        return CountTokens(instance_count=len(scene.semantics.features))


@dataclass(frozen=True)
class ExtendedTokens(NearTokens, CountTokens, Tokens):
    """The tokens of shards that were built after both levels were added."""


@pytest.fixture
def added_levels(monkeypatch):
    monkeypatch.setitem(LEVELS, "near", NearTokens)
    monkeypatch.setitem(LEVELS, "count", CountTokens)


def build_scene(ranges_m):
    """Return a viewpoint with one Gaussian per instance, in which instance `i` has the one-hot feature `i`."""
    count = len(ranges_m)
    directions = np.tile([0.0, 1, 0], (count, 1))
    gaussians = Gaussians(
        means_m=directions * np.array(ranges_m)[:, None],
        scales_m=np.full((count, 3), 0.1),
        rotations=np.tile([1.0, 0, 0, 0], (count, 1)),
        opacities=np.ones(count),
        colours=np.ones((count, 3)),
        instance_ids=np.arange(count),
    )
    return compute_pooling_weights(gaussians, Semantics(np.ones((36, 4)), np.eye(count, 4), directions, np.ones(count)))


def pool_tokens(token_type, scene):
    """Pool only the levels that `token_type` has, whichever are registered."""
    levels = [level for level in (Views2d, *LEVELS.values()) if issubclass(token_type, level)]
    return token_type(**{name: array for level in levels for name, array in vars(level.pool(scene)).items()})


def write_test_shard(directory, scan, token_type, with_gaussians=False):
    scenes = [build_scene(ranges_m) for ranges_m in INSTANCE_RANGES_M.values()]
    tiers = [TierData({}, [pool_tokens(token_type, scene) for scene in scenes])]
    if with_gaussians:
        tiers.append(TierData({}, [scene.gaussians for scene in scenes]))
    write_shard(directory / f"{scan}.h5", scan, list(INSTANCE_RANGES_M), np.zeros((3, 3)), *tiers)


@pytest.mark.parametrize(
    ("token_type", "with_gaussians", "levels"),
    [(ExtendedTokens, False, None), (ExtendedTokens, False, ["near", "count"]), (Tokens, True, ["near", "count"])],
)
def test_added_levels_are_read_or_pooled_and_padded(token_type, with_gaussians, levels, added_levels, tmp_path):
    write_test_shard(tmp_path, "flat", token_type, with_gaussians)
    dataset = TokenDataset(tmp_path, levels=levels)
    batch = dataset.collate([dataset[index] for index in range(3)])
    assert batch["near_mask"].tolist() == [[True, True], [False, False], [True, False]]
    for index, rows in enumerate(NEAR_ROWS.values()):
        assert np.array_equal(batch["nearby_vectors"][index, batch["near_mask"][index]], np.eye(4)[rows])
    assert batch["instance_count"].tolist() == [3, 2, 4]


def test_the_default_levels_are_those_that_all_shards_store(added_levels, tmp_path):
    write_test_shard(tmp_path, "flat", ExtendedTokens)
    write_test_shard(tmp_path, "loft", Tokens)
    dataset = TokenDataset(tmp_path)
    assert dataset.levels == ("2d", "scene", "view", "instance")
    assert dataset["flat", "a"].keys() == dataset["loft", "a"].keys()


def test_a_level_that_is_neither_stored_nor_computable_is_refused(added_levels, tmp_path):
    write_test_shard(tmp_path, "flat", Tokens)
    with pytest.raises(UserError, match=r"flat\.h5 .*nearby_vectors"):
        TokenDataset(tmp_path, levels=["near"])


@pytest.mark.parametrize("levels", [["views"], "view"])
def test_invalid_levels_are_refused(levels, tmp_path):
    with pytest.raises(UserError, match=r"levels must be a list of .*, got"):
        TokenDataset(tmp_path, levels=levels)


def test_loader_workers_return_padded_masked_tokens_without_nan(house_maps):
    dataset = TokenDataset(house_maps, levels=["2d", "scene", "view", "instance", "object"])
    maps = Maps(house_maps)
    assert dataset[dataset.keys[3]]["view_clip"].equal(dataset[3]["view_clip"])
    batches = list(DataLoader(dataset, 5, num_workers=1, collate_fn=dataset.collate))
    assert sum(len(batch["scan"]) for batch in batches) == len(dataset)
    assert len(set(dataset.keys)) == len(dataset)
    for batch in batches:
        assert all(isinstance(values, list) or values.isfinite().all() for values in batch.values())
        assert not batch["instance_features"][~batch["instance_mask"]].any()
        tokens = maps.tokens(batch["scan"][0], batch["viewpoint"][0])
        assert (batch["instance_features"][0, batch["instance_mask"][0]].numpy() == tokens.instance_features).all()
        assert (batch["view_geometry_measured"][0].numpy() == np.isfinite(tokens.view_geometry)).all()
