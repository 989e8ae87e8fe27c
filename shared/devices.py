"""Selects the compute device and the floating-point precision."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from gsvln.shared.errors import UserError

CPU = torch.device("cpu")
FLOAT32_ENV_VAR = "GSVLN_FLOAT32"  # Setting it to 1 disables bfloat16.
DEVICE_FILES = Path("/dev")
MIN_DRIVER_VERSIONS = {"12": 525, "13": 580}  # by CUDA major version
CPU_FALLBACK_HINT = "To use the CPU instead, set CUDA_VISIBLE_DEVICES to an empty string."
CUDA_12_HINT = (
    "PyTorch's last build for CUDA 12 runs on Pascal to Hopper, with driver 525 or later. "
    "In gsvln's environment, run `pip install --force-reinstall torch==2.14.1 torchvision==0.29.1 "
    "--index-url https://download.pytorch.org/whl/cu126`. Building maps then needs a CUDA 12 toolkit too."
)


def select_device() -> torch.device:
    """Return the GPU if the machine has one, and otherwise the CPU.

    Raises:
        UserError: PyTorch cannot use the GPU. A silent fallback to the CPU would make a job take days.
    """
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # PyTorch warns about the conditions that are raised here.
        if torch.cuda.is_available():
            _validate_compute_capability()
            return torch.device("cuda")
        if _has_accessible_gpu():
            raise UserError(f"{_describe_cuda_failure()} {CPU_FALLBACK_HINT}")
    return CPU


def describe_device(device: torch.device, dtype: torch.dtype | None = None) -> str:
    """Describe `device` and `dtype`, by default its compute dtype, as in "NVIDIA H100 in bfloat16"."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else f"{torch.get_num_threads()} CPU thread(s)"
    dtype_name = str(dtype or select_compute_dtype(device)).removeprefix("torch.")
    return f"{name} in {dtype_name}"


def select_compute_dtype(device: torch.device) -> torch.dtype:
    """Return bfloat16 if `device` supports it natively, and otherwise float32, which is faster than emulation."""
    if os.environ.get(FLOAT32_ENV_VAR) == "1":
        return torch.float32
    if device.type == "cuda":
        supports_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        capabilities = torch.cpu.get_capabilities()
        supports_bfloat16 = any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16"))
    return torch.bfloat16 if supports_bfloat16 else torch.float32


@contextmanager
def enable_mixed_precision(device: torch.device) -> Iterator[None]:
    """Autocast to the compute dtype of `device`, and disable cuDNN's attention backend.

    That backend builds an execution plan per input shape, and the numbers of crops and prompts rarely repeat.
    """
    with (
        torch.autocast(device.type, torch.bfloat16, enabled=select_compute_dtype(device) == torch.bfloat16),
        sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]),
    ):
        yield


@contextmanager
def disable_tf32() -> Iterator[None]:
    """Stop cuDNN from rounding float32 to TF32's 10-bit mantissa, which it does by default, including in LSTMs."""
    with torch.backends.cudnn.flags(enabled=torch.backends.cudnn.enabled, allow_tf32=False):
        yield


def _has_accessible_gpu() -> bool:
    """Return whether this process may use a GPU. A job scheduler denies access to unallocated GPUs' device files."""
    if os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1", "NoDevFiles"):
        return False
    return any(os.access(path, os.R_OK | os.W_OK) for path in DEVICE_FILES.glob("nvidia[0-9]*"))


def _describe_cuda_failure() -> str:
    """Explain why CUDA is unavailable on a machine that has a GPU, and how to fix it."""
    if not torch.version.cuda:
        return f"this machine has a GPU, and this PyTorch was built without CUDA. {_format_reinstall_hint()}"
    cuda_major = torch.version.cuda.partition(".")[0]
    min_driver_version = MIN_DRIVER_VERSIONS.get(cuda_major, "for that release")
    alternative = "" if cuda_major == "12" else f" Alternatively, change the PyTorch build. {CUDA_12_HINT}"
    return (
        f"this machine has a GPU that PyTorch cannot use. PyTorch was built for CUDA {torch.version.cuda}, which "
        f"needs NVIDIA's driver {min_driver_version} or later: `nvidia-smi` shows the installed version. Update "
        f"the driver.{alternative}"
    )


def _validate_compute_capability() -> None:
    """Raise `UserError` unless this PyTorch build has kernels for the GPU.

    A binary (`sm_80`) runs on its major version, from its minor version up. PTX (`compute_80`) also runs on every
    later major version.
    """
    major, minor = torch.cuda.get_device_capability()
    device_capability = 10 * major + minor
    built_capabilities = []
    for architecture in torch.cuda.get_arch_list():
        code_type, version = architecture.split("_")
        capability = int(version.rstrip("af"))
        if capability <= device_capability and (code_type == "compute" or capability // 10 == major):
            return
        built_capabilities.append(capability)
    hint = CUDA_12_HINT if device_capability < min(built_capabilities) else _format_reinstall_hint()
    raise UserError(
        f"this PyTorch has no kernels for the {torch.cuda.get_device_name()}, whose compute capability is "
        f"{major}.{minor}. {hint} {CPU_FALLBACK_HINT}"
    )


def _format_reinstall_hint() -> str:
    requirements = [f"{name}=={metadata.version(name).partition('+')[0]}" for name in ("torch", "torchvision")]
    return f"In gsvln's environment, run `pip install --force-reinstall {' '.join(requirements)}`."
