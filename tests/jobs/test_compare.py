"""`gsvln compare` accepts only finished, distinct seeds of one experiment, and qualifies its numbers."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from gsvln.navigator.evaluation.run_groups import resolve_group, validate_group
from gsvln.shared.data import PathOverrides
from gsvln.shared.errors import UserError
from gsvln.shared.files import hash_file, read_json, write_json
from gsvln.shared.store import TierData, write_shard
from tests.helpers.fakes import FEATURE_DIM
from tests.helpers.synthetic import make_random_tokens


@pytest.fixture
def group_directory(seeds, tmp_path):
    return shutil.copytree(seeds, tmp_path / "group")


def set_metadata(run_directory, key, value):
    record = read_json(run_directory / "run.json")
    *parents, name = key.split(".")
    section = record
    for parent in parents:
        section = section[parent]
    section[name] = value
    write_json(run_directory / "run.json", record)


def validate_directory(directory):
    validate_group(resolve_group(str(directory), PathOverrides()), "best")


def test_an_unfinished_run_is_refused_by_compare_and_labelled_by_eval(group_directory, gsvln):
    run = group_directory / "1"
    set_metadata(run, "budget.steps", 400)
    for arguments in ([group_directory], [group_directory / "0", run]):
        status, _, messages = gsvln("compare", *arguments)
        assert status == 1
        assert f"{run} is unfinished, at step 2 of 400" in messages
    assert "unfinished, at step 2 of 400" in gsvln("eval", "--run", run)[1]


@pytest.mark.parametrize(
    ("key", "value", "expected_message"),
    [
        ("settings.model.levels", [], "model.levels"),
        ("settings.train.rate", 0.1, "train.rate"),
        ("budget.steps", 1, "budget.steps"),
        ("inputs.episodes.augment", "other", "episodes.augment"),
        ("inputs.maps.tokens.fingerprint", "other", "maps.tokens.fingerprint"),
        ("inputs.graphs.house0", "other", "graphs.house0"),
        ("inputs.start_from", "other", "start_from"),
        ("splits.val_unseen.maps", "other", "map_values"),
        ("settings.train.seed", 0, "both have seed 0"),
    ],
)
def test_a_group_must_be_distinct_seeds_of_one_experiment(group_directory, key, value, expected_message):
    set_metadata(group_directory / "1", "settings.train.cpu_pass", 3)
    validate_directory(group_directory)
    set_metadata(group_directory / "1", key, value)
    with pytest.raises(UserError, match=expected_message):
        validate_directory(group_directory)


def test_a_backup_is_not_another_seed(group_directory):
    shutil.copytree(group_directory / "0", group_directory / "0.bak")
    with pytest.raises(UserError, match=r"0\.bak is a copy of"):
        validate_directory(group_directory)


def test_a_group_is_evaluated_on_one_set_of_maps(group_directory, houses, gsvln, tmp_path):
    graph = houses.graph("house1")
    tokens = [make_random_tokens(np.random.default_rng(9), 3, FEATURE_DIM) for _ in graph.viewpoints]
    tier = TierData({"source": "noise"}, tokens)
    write_shard(tmp_path / "maps/house1.h5", "house1", graph.viewpoints, graph.positions_m, tier)
    set_metadata(group_directory / "1", "paths.maps", str(tmp_path / "maps"))
    assert "have different values" in gsvln("compare", group_directory)[2]
    assert gsvln("compare", group_directory, "--maps", tmp_path / "maps")[0] == 0


@pytest.fixture
def sweep_directory(tmp_path, monkeypatch):
    for name in ("map-seed=0", "map-seed=1", "no-map-seed=0", "sweep/lr=1,seed=0", "sweep/lr=2,seed=0"):
        write_json(tmp_path / name / "run.json", {})
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("argument", "expected_name", "expected_runs"),
    [
        ("map-seed=*", "map-seed=*", ["map-seed=0", "map-seed=1"]),
        ("no-map-seed=*", "no-map-seed=*", ["no-map-seed=0"]),
        ("w/ map=map-seed=*", "w/ map", ["map-seed=0", "map-seed=1"]),
        ("map-seed=1,map-seed=0", "map-seed=1,map-seed=0", ["map-seed=1", "map-seed=0"]),
        ("lr=1e-3=map-seed=0,map-seed=1", "lr=1e-3", ["map-seed=0", "map-seed=1"]),
        ("a=sweep/lr=1,seed=*", "a", ["sweep/lr=1,seed=0"]),
        ("all=./*", "all", ["map-seed=0", "map-seed=1", "no-map-seed=0"]),
    ],
)
def test_paths_and_names_may_contain_equals_signs(sweep_directory, argument, expected_name, expected_runs):
    group = resolve_group(argument, PathOverrides())
    assert group.name == expected_name
    assert [run.path for run in group.runs] == [Path(name) for name in expected_runs]


@pytest.mark.parametrize("argument", ["nomap-seed=*", "map-seed=0,map-seed=7", "name=", "map-seed=0,"])
def test_a_path_or_pattern_without_a_match_is_refused(sweep_directory, argument):
    with pytest.raises(UserError, match="no run"):
        resolve_group(argument, PathOverrides())


@pytest.mark.parametrize("flag", ["--format=text", "--format=csv", "--format=markdown", "--format=latex", "--json"])
def test_every_format_names_the_selection_split_and_explains_missing_intervals(seeds, gsvln, flag):
    for groups in ([seeds / "0", seeds / "1"], [seeds / "0", seeds]):
        output = gsvln("compare", *groups, flag)[1].replace("\\_", "_")
        assert "selected on val_unseen by SPL" in output
        assert "needs two scans, and this split has 1" in output


def test_the_last_checkpoint_can_be_compared_and_is_not_labelled_as_selected(seeds, gsvln):
    result = json.loads(gsvln("compare", seeds, "--checkpoint=last", "--json")[1])["splits"]["val_unseen"]
    expected_hashes = [hash_file(seeds / seed / "last.safetensors") for seed in "01"]
    assert [entry["checkpoint_sha256"] for entry in result["made_by"][0]] == expected_hashes
    assert not result["is_selection_split"]
    rows = csv.DictReader(gsvln("compare", seeds, "--split=val_seen,val_unseen", "--format=csv")[1].splitlines())
    assert {row["split"]: row["is_selection_split"] for row in rows} == {"val_seen": "False", "val_unseen": "True"}
