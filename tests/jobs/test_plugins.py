"""Tests of a policy, map levels and losses in a user's package outside the checkout, through the command line."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from gsvln.navigator.data import custom_records
from gsvln.navigator.data.feature_store import load_feature_store
from gsvln.navigator.plugins import hash_plugin_source, import_plugin
from gsvln.navigator.runs.checkpoints import read_checkpoint
from gsvln.navigator.training.metrics_logger import read_scalars
from gsvln.navigator.training.trainer import Trainer
from gsvln.shared.geometry import normalize_vectors
from gsvln.shared.records import Gaussians
from gsvln.shared.records.tokens import Views2d
from gsvln.shared.store import TierData, write_shard
from gsvln.shared.store.directory import get_shard_path, open_shard
from tests.helpers import lab_plugins
from tests.helpers.fakes import FEATURE_DIM
from tests.helpers.synthetic import make_random_tokens

EXAMPLE_PATH = Path(__file__).parents[2] / "examples" / "new_policy.py"
POLICY = "my_lab.policy:TransformerPolicy"
LEVELS = ("my_lab.plugins:LowLevel", "my_lab.plugins:MeanViewLevel")
LOSSES = ("my_lab.plugins:DistanceLoss", "my_lab.plugins:compute_entropy_loss")
POLICY_FLAGS = ("--model.policy", POLICY, "--model.options", "depth=2", "--train.losses", *LOSSES)
LEVEL_FLAGS = ("--model.levels", "surroundings", *LEVELS, "--train.losses", *LOSSES)
SHORT_FLAGS = ("--budget.steps=2", "--train.validations=1")

MINIMAL_POLICY = """
import torch
from torch import nn
from gsvln import NavigationPolicy
from gsvln.navigator.extend import PolicyOutput

class Base(NavigationPolicy):
    def __init__(self, text, config, task, feature_dim):
        super().__init__(text, config, task, feature_dim)
        self.head = nn.Linear(12, 1)
        self.tied_head = self.head

    def predict_action(self, inputs, state):
        return PolicyOutput(inputs.convert_action_scores(self.head(inputs.actions.positions)[..., 0])), state
"""


def unload_package():
    for name in [name for name in sys.modules if name.partition(".")[0] == "my_lab"]:
        del sys.modules[name]


@pytest.fixture(autouse=True)
def package(tmp_path, monkeypatch):
    """Return the package my_lab, in a working directory that is not on `sys.path`."""
    directory = tmp_path / "project" / "my_lab"
    directory.mkdir(parents=True)
    (directory / "__init__.py").touch()
    (directory / "minimal.py").write_text(MINIMAL_POLICY)
    shutil.copyfile(EXAMPLE_PATH, directory / "policy.py")
    shutil.copyfile(lab_plugins.__file__, directory / "plugins.py")
    absolute_paths = [str(Path(path).absolute()) for path in sys.path]
    monkeypatch.setattr(sys, "path", absolute_paths)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setenv("HF_HOME", os.environ.get("HF_HOME") or str(get_cache_home() / "huggingface"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.chdir(directory.parent)
    yield directory
    unload_package()


def get_cache_home():
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()


@pytest.fixture(scope="module")
def gaussian_maps(houses, tmp_path_factory):
    """Return shards with random tokens, and 12 random Gaussians in 4 instances at every viewpoint."""
    maps = tmp_path_factory.mktemp("gaussian-maps")
    rng = np.random.default_rng(0)
    for graph in map(houses.graph, houses.scan_ids):
        tokens = [make_random_tokens(rng, 4, FEATURE_DIM) for _ in graph.viewpoints]
        gaussians = [
            Gaussians(
                means_m=rng.normal(0.7, 1, (12, 3)),
                scales_m=rng.uniform(0.1, 0.3, (12, 3)),
                rotations=normalize_vectors(rng.normal(size=(12, 4))),
                opacities=np.ones(12),
                colours=rng.random((12, 3)),
                instance_ids=rng.integers(4, size=12),
            )
            for _ in graph.viewpoints
        ]
        tiers = [TierData({"fit": {"face_size": 48}}, gaussians), TierData({"source": "noise"}, tokens)]
        write_shard(get_shard_path(maps, graph.scan), graph.scan, graph.viewpoints, graph.positions_m, *tiers)
    return maps


@pytest.mark.parametrize("plugin_flags", [POLICY_FLAGS, LEVEL_FLAGS], ids=["policy", "levels"])
def test_plugins_are_trained_resumed_evaluated_compared_and_reported(
    gsvln, command, gaussian_maps, tmp_path, monkeypatch, plugin_flags
):
    flags = ("--maps", gaussian_maps, "--budget.steps=20", "--train.validations=2", *plugin_flags)
    status, _, messages = gsvln(*command(tmp_path / "uninterrupted", *flags))
    assert status == 0, messages
    expected_tensors = read_checkpoint(tmp_path / "uninterrupted" / "last.safetensors")
    assert expected_tensors["losses.0.scale"] != 0
    assert {f"loss/{name}" for name in LOSSES} <= read_scalars(tmp_path / "uninterrupted" / "curves").keys()

    run = tmp_path / "run"
    train_step = Trainer.train_step

    def interrupt_at_step_12(trainer):
        if trainer.state.step == 12:
            raise InterruptedError
        return train_step(trainer)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "train_step", interrupt_at_step_12)
        assert gsvln(*command(run, *flags))[0] != 0
    status, _, messages = gsvln("train", "--run", run)
    assert "at step 10" in messages
    assert status == 0, messages
    torch.testing.assert_close(read_checkpoint(run / "last.safetensors"), expected_tensors, rtol=0, atol=0)

    status, output, messages = gsvln("eval", "--run", run, "--json")
    assert status == 0, messages
    assert json.loads(output)["tl"] > 0
    status, output, messages = gsvln("compare", run, tmp_path / "uninterrupted")
    assert status == 0, messages
    assert "uninterrupted" in output
    status, output, messages = gsvln("report", run, "--episodes=2")
    assert status == 0, messages
    assert ("logit" if POLICY in plugin_flags else LEVELS[0]) in Path(output.strip()).read_text()


def test_ray_workers_import_a_package_in_the_working_directory(command, tmp_path):
    """`python -P` leaves the working directory off `sys.path`, as the `gsvln` script does."""
    arguments = command(tmp_path / "run", *POLICY_FLAGS, *SHORT_FLAGS, "--workers=2")
    process = subprocess.run(
        [sys.executable, "-P", "-m", "gsvln", *map(str, arguments)], capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    assert "node_head.weight" in read_checkpoint(tmp_path / "run" / "best.safetensors", "policy.")


def test_the_example_trains_and_writes_a_leaderboard_file(houses, noise_maps, tmp_path):
    arguments = [EXAMPLE_PATH, houses.data, noise_maps, "--episodes=20", "--out=out/predictions.json"]
    process = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert process.stdout.splitlines()[-1].startswith("SR ")
    assert "trajectory" in json.loads(Path("out/predictions.json").read_text())[0]


def test_a_minimal_policy_with_tied_weights_and_no_object_logits_trains_on_reverie(gsvln, command, tmp_path):
    flags = ("--task=reverie", "--model.policy=my_lab.minimal:Base", *SHORT_FLAGS)
    status, _, messages = gsvln(*command(tmp_path / "run", *flags))
    assert status == 0, messages
    assert "returns no object_logits" in messages
    assert gsvln("eval", "--run", tmp_path / "run")[0] == 0


def test_a_policy_that_fails_at_once_can_be_corrected_in_the_same_run_directory(gsvln, command, package, tmp_path):
    arguments = command(tmp_path / "run", "--model.policy=my_lab.minimal:Base", *SHORT_FLAGS)
    (package / "minimal.py").write_text(MINIMAL_POLICY.replace("), state", ")"))
    assert gsvln(*arguments)[0] == 1
    (package / "minimal.py").write_text(MINIMAL_POLICY)
    unload_package()
    status, _, messages = gsvln(*arguments)
    assert status == 0, messages


INVALID_PLUGINS = [
    # The flag, the source of my_lab.invalid:Plugin, and a part of the message.
    ("--model.policy", "", "does not define Plugin"),
    ("--model.policy", "import absent_dependency", "invalid.py:7: No module named 'absent_dependency'"),
    ("--model.policy", "def Plugin(:", "SyntaxError"),
    ("--model.policy", "Plugin = 3", "must be a class or a function"),
    ("--model.policy", "class Plugin(nn.Module): pass", "must be a subclass of gsvln.NavigationPolicy"),
    ("--model.policy", "class Plugin(NavigationPolicy): pass", "must define predict_action(self, inputs, state)"),
    ("--model.policy", "class Plugin(Base):\n def __init__(self, config): pass", "got __init__(self, config)"),
    ("--model.policy", "class Plugin(Base):\n def __init__(self, *_): pass", "constructing my_lab.invalid:Plugin"),
    (
        "--model.policy",
        "class Plugin(Base):\n def predict_action(self, inputs, state): return inputs.actions.mask",
        "must return a pair (PolicyOutput, state), got Tensor",
    ),
    (
        "--model.policy",
        "class Plugin(Base):\n def predict_action(self, inputs, state): return PolicyOutput(torch.ones(3)), state",
        "must return logits of shape [batch 1+slot]",
    ),
    (
        "--model.policy",
        "class Plugin(Base):\n def predict_action(self, *args):"
        " return super().predict_action(*args)[0], torch.ones(1, 4)",
        "first axis is the batch (4)",
    ),
    ("--model.levels", "class Plugin(nn.Module): reads = ()", "must define forward(self, intent, obs)"),
    ("--model.levels", "class Plugin(MeanViewLevel): reads = LowTokens", "must be a tuple of record types"),
    ("--model.levels", "class Plugin(MeanViewLevel): reads = (LevelTokens,)", "must define the static method pool"),
    ("--model.levels", "class Plugin(MeanViewLevel): reads = (LowTokens,)", "is pooled from the Gaussians"),
    ("--model.levels", "class Plugin(MeanViewLevel):\n def forward(self, intent, obs): return intent", "[row 1 width]"),
    ("--train.losses", "class Plugin: pass", "must be a function or a subclass of torch.nn.Module"),
    ("--train.losses", "def Plugin(logits, labels): pass", "must define Plugin(inputs), got Plugin(logits, labels)"),
    ("--train.losses", "def Plugin(inputs): return 0.0", "must return a scalar tensor"),
    ("--train.losses", "def Plugin(inputs): return inputs.output.logits.mean()", "inputs.action_mask"),
]
INVALID_PLUGIN_IMPORTS = """
import torch
from torch import nn
from gsvln.navigator.extend import LevelTokens, NavigationPolicy, PolicyOutput
from my_lab.minimal import Base
from my_lab.plugins import LowTokens, MeanViewLevel
"""


@pytest.mark.parametrize(("flag", "source", "expected_message"), INVALID_PLUGINS)
def test_a_plugin_that_breaks_the_interface_is_a_user_error(
    gsvln, command, package, tmp_path, flag, source, expected_message
):
    (package / "invalid.py").write_text(INVALID_PLUGIN_IMPORTS + source)
    status, _, messages = gsvln(*command(tmp_path / "run", flag, "my_lab.invalid:Plugin"))
    assert status == 1
    assert expected_message in messages


def test_a_missing_module_is_a_user_error(gsvln, command, tmp_path):
    status, _, messages = gsvln(*command(tmp_path / "run", "--model.policy=my_lab.absent.model:Plugin"))
    assert status == 1
    assert "there is no module my_lab.absent" in messages


@pytest.mark.parametrize(
    ("file_name", "old_text", "new_text", "changes_hash"),
    [
        ("minimal.py", "nn.Linear(12, 1)", "nn.Linear(\n  12,  # positions\n  1,\n)", False),
        ("minimal.py", "(NavigationPolicy):", '(NavigationPolicy):\n    """A docstring."""', False),
        ("policy.py", "BATCH_SIZE = 16", "BATCH_SIZE = 8", False),
        ("minimal.py", "[..., 0]", "[..., False]", True),
        ("plugins.py", "< 0]", "< 1]", True),
        ("derived.py", "(LowTokens,)", "(LowTokens, LowTokens)", True),
    ],
)
def test_the_source_hash_covers_the_code_of_a_class_its_bases_and_its_records(
    package, file_name, old_text, new_text, changes_hash
):
    (package / "derived.py").write_text(INVALID_PLUGIN_IMPORTS + "class Derived(Base): extra_records = (LowTokens,)")
    original_hash = hash_plugin_source("my_lab.derived:Derived")
    source = (package / file_name).read_text()
    assert old_text in source
    (package / file_name).write_text(source.replace(old_text, new_text) + "\n")
    unload_package()
    assert (hash_plugin_source("my_lab.derived:Derived") != original_hash) == changes_hash


def test_a_custom_record_is_pooled_once_for_each_version_of_its_source(houses, gaussian_maps, package, monkeypatch):
    graph = houses.graph("house1")

    def load_directions():
        record_type = import_plugin("my_lab.plugins:LowTokens")
        store = load_feature_store(gaussian_maps, [graph], [Views2d, record_type], torch.device("cpu"))
        features = store.gather_features(torch.arange(len(graph.viewpoints)))
        return features[record_type].low_directions[features.valid[record_type]]

    expected_directions = []
    with open_shard(gaussian_maps, graph.scan) as shard:
        for viewpoint in graph.viewpoints:
            gaussians = shard.gaussians(viewpoint)
            low_ids = sorted(set(gaussians.instance_ids[gaussians.means_m[:, 2] < 0]))
            expected_directions += shard.tokens(viewpoint).instance_directions[low_ids].tolist()
    assert load_directions().tolist() == expected_directions

    with monkeypatch.context() as patch:
        patch.delattr(custom_records, "pool_record")
        assert load_directions().tolist() == expected_directions

    source_path = package / "plugins.py"
    source_path.write_text(source_path.read_text().replace("< 0]", "< -100]"))
    unload_package()
    assert len(load_directions()) == 0
