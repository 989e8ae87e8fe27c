"""Selection of the CUDA toolkit, and gsplat's build cache. No test here needs a GPU."""

import os
import subprocess
import sys

import pytest
import torch

from gsvln.preprocess.gaussians.backends.cuda_toolkit import REQUIRED_HEADERS, find_toolkit
from gsvln.preprocess.gaussians.backends.gsplat_build import EXTENSION_NAME, load_kernels
from gsvln.shared.errors import UserError

requires_pip_nvcc = pytest.mark.skipif(
    not (torch.version.cuda or "").startswith("13"), reason="pip has nvcc only from CUDA 13"
)


def write_script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


def make_fake_toolkit(home, version, include_directory="include"):
    """Create a toolkit whose nvcc reports `version` and fails on any argument but --version."""
    write_script(
        home / "bin/nvcc", f"echo 'Cuda compilation tools, release {version}, V{version}.1'\n[ $1 = --version ]"
    )
    if include_directory:
        for name in REQUIRED_HEADERS:
            header_path = home / include_directory / name
            header_path.parent.mkdir(parents=True, exist_ok=True)
            header_path.touch()
    return home


@pytest.fixture
def unusable_toolkits(tmp_path, monkeypatch):
    """Put an outdated toolkit in CUDA_HOME, and an nvcc without headers on PATH."""
    monkeypatch.setenv("CUDA_HOME", str(make_fake_toolkit(tmp_path / "old", "11.8")))
    monkeypatch.setenv("PATH", str(make_fake_toolkit(tmp_path / "partial", "12.6", include_directory=None) / "bin"))


@pytest.fixture
def cuda_12(unusable_toolkits, monkeypatch):
    """Simulate PyTorch for CUDA 12.6, for which pip has no nvcc."""
    monkeypatch.setattr(torch.version, "cuda", "12.6")


@requires_pip_nvcc
def test_the_toolkit_from_pip_takes_precedence_over_the_environment(unusable_toolkits):
    toolkit = find_toolkit()
    assert toolkit.version == torch.version.cuda
    assert toolkit.home.parts[-2:] == ("nvidia", "cu13")


def test_the_error_lists_every_rejected_toolkit(cuda_12):
    with pytest.raises(UserError, match=r"old is CUDA 11\.8; .*partial has nvcc without its headers.*set CUDA_HOME"):
        find_toolkit()


def test_an_exact_version_takes_precedence_over_a_matching_major_version(cuda_12, tmp_path, monkeypatch):
    newer_home = make_fake_toolkit(tmp_path / "cuda-12.9", "12.9", "targets/x86_64-linux/include")
    monkeypatch.setenv("CUDA_HOME", str(newer_home))
    assert find_toolkit().home == newer_home

    exact_home = make_fake_toolkit(tmp_path / "cuda-12.6", "12.6")
    monkeypatch.setenv("PATH", str(exact_home / "bin"))
    assert find_toolkit().home == exact_home


def test_a_symlink_on_path_resolves_to_its_toolkit(cuda_12, tmp_path, monkeypatch):
    home = make_fake_toolkit(tmp_path / "cuda-12.6", "12.6")
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/nvcc").symlink_to(home / "bin/nvcc")
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    assert find_toolkit().home == home


@requires_pip_nvcc
def test_a_wrapper_script_on_path_resolves_to_its_toolkit(tmp_path, monkeypatch):
    """The real nvcc from pip serves as the system toolkit, since it must report its directory."""
    home = find_toolkit().home
    write_script(tmp_path / "bin/nvcc", f'exec "{home}/bin/nvcc" "$@"')
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)
    monkeypatch.delenv("CUDA_HOME", raising=False)
    monkeypatch.setitem(sys.modules, "nvidia", None)  # hides pip's package
    assert find_toolkit().home == home.resolve()


def test_a_failed_build_names_its_toolkit_and_writes_one_log_per_architecture(tmp_path):
    """The build runs in a subprocess, since it modifies the environment."""
    home = make_fake_toolkit(tmp_path / "broken", "13.0")
    script = f"""
import sys
import torch
from gsvln.shared.errors import UserError
from {load_kernels.__module__} import load_kernels

sys.modules["nvidia"] = None  # hides pip's package
torch.version.cuda = "13.0"
for capability in ((8, 0), (9, 0)):
    try:
        load_kernels(capability)
    except UserError as error:
        print(error)
"""
    environment = os.environ | {"CUDA_HOME": str(home), "TORCH_EXTENSIONS_DIR": str(tmp_path / "cache"), "CXX": "false"}
    process = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=True
    )
    assert process.stdout.count(f"did not compile with the CUDA 13.0 toolkit in {home}") == 2
    log_paths = sorted((tmp_path / "cache").glob(f"*/{EXTENSION_NAME}.log"))
    assert [path.parent.name.rpartition("-")[2] for path in log_paths] == ["sm80", "sm90"]
