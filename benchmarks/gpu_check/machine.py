"""Describes the machine, and checks that gsplat compiles and is correct on it."""

import platform
import shutil
import subprocess
import sys
from contextlib import suppress
from importlib import metadata

import torch

from gsvln.shared.devices import describe_device, select_device
from gsvln.shared.errors import UserError
from gsvln.shared.version import format_version, get_code_version

REPORTED_PACKAGES = ("torch", "gsplat", "transformers", "open_clip_torch", "numba", "nvidia-cuda-nvcc")
GPU_TEST_PATHS = ("tests/preprocess/test_rasterizer.py", "tests/preprocess/test_gaussians.py")


def validate_device(device: torch.device) -> None:
    """Raise `UserError` if `device` is a GPU and none is usable."""
    if device.type == "cuda" and select_device().type != "cuda":
        raise UserError("No GPU is available. To run the checks on the CPU, use `make gpu-check ARGS=--cpu`.")


def describe_machine(device: torch.device) -> str:
    """Print the library and driver versions, even if `device` is unusable, and return a description of it."""
    print(f"- {format_version(get_code_version())}")
    print(f"- Python {platform.python_version()} on {platform.platform()}")
    for package in REPORTED_PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            print(f"- {package} {metadata.version(package)}")
    print(f"- PyTorch was built for CUDA {torch.version.cuda}")
    if shutil.which("nvidia-smi"):
        query = "--query-gpu=name,driver_version,compute_cap,memory.total,memory.used"
        subprocess.run(["nvidia-smi", query, "--format=csv"], check=False)
    validate_device(device)
    return f"- Device: {describe_device(device)}"


def compile_kernels(device: torch.device) -> str:
    """Compile and load gsplat's CUDA kernels if `device` is a GPU, and return the result."""
    from gsvln.preprocess.gaussians.backends.gsplat_build import load_kernels

    validate_device(device)
    if device.type == "cpu":
        return "Skipped: the CPU rasterizer needs no CUDA kernels."
    load_kernels()
    return "gsplat's kernels are loaded."


def run_gpu_tests(device: torch.device) -> str:
    """Run the rasterizer's tests that are marked `gpu`, and return the result."""
    validate_device(device)
    command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "-p", "no:cacheprovider", *GPU_TEST_PATHS]
    subprocess.run(command, check=True)
    if not torch.cuda.is_available():
        return "Skipped: these tests need a GPU."
    return "gsplat agrees with the dense reference and the CPU rasterizer."
