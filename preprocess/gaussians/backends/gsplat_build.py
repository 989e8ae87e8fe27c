"""Builds gsplat's CUDA kernels on first use, once per GPU architecture, in PyTorch's extension cache."""

import functools
import importlib.util
import logging
import os
import shutil
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from importlib import metadata
from pathlib import Path

import psutil
import torch
from filelock import FileLock, Timeout

from gsvln.preprocess.gaussians.backends.cuda_toolkit import CudaToolkit, find_toolkit
from gsvln.shared.devices import CPU_FALLBACK_HINT
from gsvln.shared.errors import UserError
from gsvln.shared.files import write_atomically

log = logging.getLogger(__name__)

EXTENSION_NAME = "gsplat_cuda"
PREBUILT_MODULE = "gsplat.csrc"  # gsplat imports this module if it exists, and otherwise starts a JIT build.
MAX_COMPILE_JOBS = 8
BYTES_PER_COMPILE_JOB = 4 << 30
PROGRESS_INTERVAL_SECONDS = 30


@functools.cache
def load_kernels(capability: tuple[int, int] | None = None) -> None:
    """Load gsplat's kernels. They are compiled first unless a cached build exists, which needs no compiler.

    Args:
        capability: The CUDA compute capability to build for, by default the current GPU's.

    Raises:
        UserError: If a compiler is missing, the build fails, or the cached library does not load.
    """
    if importlib.util.find_spec(PREBUILT_MODULE):  # The installed wheel includes the kernels.
        return
    major, minor = capability or torch.cuda.get_device_capability()
    architecture = f"{major}{minor}"
    library_path = _get_cache_directory(architecture) / f"{EXTENSION_NAME}.so"
    if not library_path.exists():
        library_path.parent.mkdir(parents=True, exist_ok=True)
        with _acquire_lock(FileLock(library_path.with_suffix(".lock"))):
            if not library_path.exists():  # The previous holder of the lock may have built it.
                _compile_library(library_path, architecture, find_toolkit())
    _import_library(library_path)


def _import_library(library_path: Path) -> None:
    spec = importlib.util.spec_from_file_location(EXTENSION_NAME, library_path)
    assert spec is not None
    assert spec.loader is not None
    try:
        module = importlib.util.module_from_spec(spec)
    except ImportError as error:
        raise UserError(f"{library_path} failed to load ({error}). Delete its directory to recompile it.") from error
    sys.modules[PREBUILT_MODULE] = module
    spec.loader.exec_module(module)


def _get_cache_directory(architecture: str) -> Path:
    """Return a directory named after all dependencies of the build, since cluster nodes share a home directory."""
    from torch.utils.cpp_extension import get_default_build_root

    versions = f"gsplat{metadata.version('gsplat')}-torch{torch.__version__}-cuda{torch.version.cuda}"
    root = Path(os.environ.get("TORCH_EXTENSIONS_DIR") or get_default_build_root())
    return root / f"{versions}-{sys.implementation.cache_tag}-{os.uname().machine}-sm{architecture}"


def _acquire_lock(lock: FileLock) -> AbstractContextManager[object]:
    try:
        return lock.acquire(blocking=False)
    except Timeout:
        log.info("Waiting for another process, which is compiling gsplat in %s.", Path(lock.lock_file).parent)
        return lock.acquire()


def _compile_library(library_path: Path, architecture: str, toolkit: CudaToolkit) -> None:
    """Compile gsplat into `library_path`. An interrupted build resumes from its finished object files."""
    from torch.utils import cpp_extension

    _configure_build_environment(toolkit)
    compiler = cpp_extension.get_cxx_compiler().split()[0]
    if not shutil.which(compiler):
        raise UserError(f"gsplat needs a C++ compiler, but {compiler} was not found. Install g++. {CPU_FALLBACK_HINT}")
    build_directory = library_path.with_name("build")
    _prepare_build_directory(build_directory, toolkit)

    source_root = Path(str(metadata.distribution("gsplat").locate_file("gsplat/cuda")))
    sources = sorted([*source_root.glob("csrc/*.cu"), *source_root.glob("csrc/*.cpp"), source_root / "ext.cpp"])
    include_directories = [source_root / "include", source_root / "csrc/third_party/glm", toolkit.include_directory]
    gencode_flag = f"-gencode=arch=compute_{architecture},code=sm_{architecture}"
    log.info("Compiling gsplat for sm_%s with %s. This takes several minutes, once.", architecture, toolkit)
    try:
        with _log_progress(build_directory, len(sources)):
            cpp_extension.load(
                EXTENSION_NAME,
                [str(source) for source in sources],
                extra_cflags=["-O3", "-Wno-attributes"],
                extra_cuda_cflags=["-O3", "-use_fast_math", gencode_flag],
                extra_ldflags=["-L."],
                extra_include_paths=[str(directory) for directory in include_directories],
                build_directory=str(build_directory),
                is_python_module=False,
            )
    except (RuntimeError, OSError, subprocess.CalledProcessError) as error:
        log_path = library_path.with_suffix(".log")
        log_path.write_text(str(error))
        raise UserError(
            f"gsplat did not compile with {toolkit} and {compiler}: see {log_path}. If the toolkit does not support "
            f"that C++ compiler's version, set CXX and CC to another. {CPU_FALLBACK_HINT}"
        ) from error
    with write_atomically(library_path) as temporary_path:
        shutil.copyfile(build_directory / library_path.name, temporary_path)
    shutil.rmtree(build_directory, ignore_errors=True)
    log.info("gsplat is compiled.")


def _configure_build_environment(toolkit: CudaToolkit) -> None:
    from torch.utils import cpp_extension

    # Ninja is in the interpreter's directory, which is on PATH only if the virtual environment is activated.
    os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    cpu_count = len(os.sched_getaffinity(0))
    job_count = min(MAX_COMPILE_JOBS, cpu_count, psutil.virtual_memory().available // BYTES_PER_COMPILE_JOB)
    os.environ.setdefault("MAX_JOBS", str(max(job_count, 1)))
    cpp_extension.CUDA_HOME = str(toolkit.home)  # PyTorch reads the environment variable only at import.


def _prepare_build_directory(build_directory: Path, toolkit: CudaToolkit) -> None:
    build_directory.mkdir(exist_ok=True)
    (build_directory / "lock").unlink(missing_ok=True)  # A killed build leaves PyTorch's lock file behind.
    # The linker looks for libcudart.so, but pip's package has only the versioned file name.
    runtime_link = build_directory / "libcudart.so"
    runtime_link.unlink(missing_ok=True)
    runtime_paths = sorted(toolkit.home.glob("lib*/libcudart.so.*"))
    if runtime_paths:
        runtime_link.symlink_to(runtime_paths[0])


@contextmanager
def _log_progress(build_directory: Path, source_count: int) -> Iterator[None]:
    finished = threading.Event()

    def log_periodically() -> None:
        while not finished.wait(PROGRESS_INTERVAL_SECONDS):
            object_count = len(list(build_directory.glob("*.o")))
            log.info("Compiling gsplat: %d of %d files are done.", object_count, source_count)

    threading.Thread(target=log_periodically, daemon=True).start()
    try:
        yield
    finally:
        finished.set()
