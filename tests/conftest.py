"""Fixtures that all tests share."""

import os
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from gsvln.shared.devices import FLOAT32_ENV_VAR

settings.register_profile("quick", derandomize=True, max_examples=25, deadline=None, database=None)
settings.load_profile("quick")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")


@pytest.fixture
def bfloat16_cpu(monkeypatch):
    """Make any CPU report bfloat16 instructions. PyTorch emulates them where they are missing."""
    capabilities = {**torch.cpu.get_capabilities(), "avx512_bf16": True}
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
    monkeypatch.delenv(FLOAT32_ENV_VAR, raising=False)


@pytest.fixture(scope="session")
def samples():
    """Return the directory of real samples, or skip the test."""
    if not os.environ.get("GSVLN_SAMPLES"):
        pytest.skip("GSVLN_SAMPLES does not name the real samples")
    return Path(os.environ["GSVLN_SAMPLES"])


@pytest.fixture(scope="session")
def houses(tmp_path_factory):
    """Return a read-only dataset with one training house and one unseen house."""
    from gsvln.jobs.demo.dataset import generate_dataset
    from gsvln.shared.data import DataDirectory

    directory = tmp_path_factory.mktemp("houses")
    generate_dataset(directory, 2)
    return DataDirectory(directory)


@pytest.fixture
def data(houses, tmp_path):
    """Return a writable copy of the houses' graphs and annotations."""
    return shutil.copytree(houses.data, tmp_path / "data", ignore=shutil.ignore_patterns("scans"))


@pytest.fixture(scope="session")
def noise_maps(houses, tmp_path_factory):
    """Return shards of random tokens with the houses' object ids, for tests of the navigator."""
    from tests.helpers.fakes import write_random_shards

    return write_random_shards(houses, tmp_path_factory.mktemp("noise"))


@pytest.fixture(scope="session")
def clip():
    """Return CLIP ViT-B/32 on the CPU."""
    from gsvln.preprocess.semantics.encoders.clip import load_clip_encoder
    from gsvln.shared import weights

    return load_clip_encoder(weights.find_weights(weights.CLIP_B32, weights.CLIP_FILES), torch.device("cpu"))


@pytest.fixture
def gsvln(capsys):
    """Return a function that runs the command line in this process and returns its status, stdout and stderr."""
    from gsvln.jobs.cli import main
    from tests.helpers.flags import find_unknown_flags

    def run_command(*arguments):
        status = main([str(argument) for argument in arguments])
        output, messages = capsys.readouterr()
        assert find_unknown_flags(messages, arguments[:1]) == []
        return status, output, messages

    return run_command
