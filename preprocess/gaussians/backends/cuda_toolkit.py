"""Finds a CUDA toolkit that can compile gsplat for the installed PyTorch."""

import importlib.util
import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

from gsvln.shared.devices import CPU_FALLBACK_HINT
from gsvln.shared.errors import UserError

REQUIRED_HEADERS = ("cuda_runtime.h", "cusparse.h", "crt/host_config.h")


@dataclass(frozen=True)
class CudaToolkit:
    """An installation that has `bin/nvcc` under `home`, and the required headers."""

    home: Path
    include_directory: Path
    version: str  # major.minor

    def __str__(self) -> str:
        return f"the CUDA {self.version} toolkit in {self.home}"


def find_toolkit() -> CudaToolkit:
    """Search pip's package, `CUDA_HOME` and the `nvcc` on `PATH`, in that order.

    Returns:
        The first toolkit with PyTorch's CUDA version or, failing that, with its major version, which PyTorch accepts.

    Raises:
        UserError: If there is none. The message says why every candidate was rejected.
    """
    expected_version = torch.version.cuda or ""
    major_version = expected_version.partition(".")[0]
    compatible_toolkits = []
    rejections = []
    for home in dict.fromkeys(_iter_toolkit_homes(major_version)):
        try:
            toolkit = _read_toolkit(home)
        except ValueError as error:
            rejections.append(str(error))
            continue
        if toolkit.version == expected_version:
            return toolkit
        if toolkit.version.partition(".")[0] == major_version:
            compatible_toolkits.append(toolkit)
        else:
            rejections.append(f"{home} is CUDA {toolkit.version}")
    if compatible_toolkits:
        return compatible_toolkits[0]

    if major_version == "12":  # pip's packages for CUDA 12 have no nvcc.
        hint = f"Install the CUDA {expected_version} toolkit, or load its module, and set CUDA_HOME to its directory."
    else:
        hint = f"`make install` installs it, as does `pip install 'cuda-toolkit[nvcc,cccl]=={expected_version}.*'`."
    details = f": {'; '.join(rejections)}" if rejections else ""
    raise UserError(
        f"gsplat needs the CUDA {expected_version} compiler and its headers, which are not in pip's packages, "
        f"in CUDA_HOME or on PATH{details}. {hint} {CPU_FALLBACK_HINT}"
    )


def _read_toolkit(home: Path) -> CudaToolkit:
    """Read the version and locate the headers of the toolkit in `home`. Raise `ValueError` if it is incomplete."""
    try:
        process = subprocess.run([home / "bin" / "nvcc", "--version"], capture_output=True, text=True, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise ValueError(f"{home} has no working nvcc") from error
    version_match = re.search(r"release (\d+\.\d+)", process.stdout)
    if not version_match:
        raise ValueError(f"{home} has an nvcc that reports no version")
    for include_directory in (home / "include", *home.glob("targets/*/include")):  # conda uses the second layout.
        if all((include_directory / name).is_file() for name in REQUIRED_HEADERS):
            return CudaToolkit(home, include_directory, version_match[1])
    raise ValueError(f"{home} has nvcc without its headers")


def _iter_toolkit_homes(major_version: str) -> Iterator[Path]:
    """Yield candidate directories. pip's package is first, since PyTorch pins its version."""
    nvidia_spec = importlib.util.find_spec("nvidia")
    if nvidia_spec:
        for directory in nvidia_spec.submodule_search_locations or ():
            yield Path(directory, f"cu{major_version}")
    if os.environ.get("CUDA_HOME"):
        yield Path(os.environ["CUDA_HOME"])
    nvcc = shutil.which("nvcc")
    if nvcc:
        yield from _iter_nvcc_homes(Path(nvcc).resolve())


def _iter_nvcc_homes(nvcc_path: Path) -> Iterator[Path]:
    """Yield the prefix of `nvcc_path`, then that of the compiler that it runs, since it may be a wrapper script."""
    yield nvcc_path.parents[1]
    try:
        process = subprocess.run([nvcc_path, "--dryrun", "-E", "-x", "cu", os.devnull], capture_output=True, text=True)
    except OSError:  # `_read_toolkit` reports this for the prefix above.
        return
    directory_match = re.search(r"^#\$ _HERE_=(.+)$", process.stderr, re.MULTILINE)
    if directory_match:
        yield Path(directory_match[1]).resolve().parent
