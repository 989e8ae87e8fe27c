"""Counts kernel launches, host synchronizations and host-side work of the CUDA path, on the tests' simulated GPU."""

import ctypes
import gc
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import tyro
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from benchmarks.timing import format_markdown_table
from gsvln.jobs.process import M_TRIM_THRESHOLD, prepare_process
from gsvln.navigator.config import PRESETS
from gsvln.preprocess.cache_plan.tasks import MapBuildSpec
from gsvln.preprocess.config import MapConfig
from gsvln.preprocess.worker import MapWorker
from tests.helpers.random_trainer import make_random_trainer
from tests.helpers.samples import read_sample_panorama
from tests.helpers.simulated_cuda import machine
from tests.helpers.simulated_cuda.device import CUDA, GPU, CudaTensor, find_calling_line

# Parameters of glibc's mallopt.
M_MMAP_MAX = -4
M_ARENA_MAX = -8
MAX_LAUNCH_OVERHEAD_SECONDS = 100e-6  # A longer gap between two launches counts as host-side work.
PRINTED_LINE_COUNT = 8


class HostWorkProfiler(TorchFunctionMode):
    """Accumulates a thread's CPU time between GPU operations, by the source line of the next operation."""

    def __init__(self) -> None:
        super().__init__()
        self.line_seconds: dict[str, float] = defaultdict(float)
        self._last_launch_time = 0.0

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        gap_seconds = time.thread_time() - self._last_launch_time
        result = function(*args, **(kwargs or {}))
        if any(isinstance(leaf, CudaTensor) for leaf in tree_leaves((args, kwargs, result))):
            if gap_seconds > MAX_LAUNCH_OVERHEAD_SECONDS:
                self.line_seconds[find_calling_line()] += gap_seconds
            self._last_launch_time = time.thread_time()
        return result

    def run_profiled(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call `function` with the remaining arguments, and record its host-side work."""
        rasterize = machine.gsplat.rasterization

        def rasterize_unprofiled(*rasterizer_args: Any, **rasterizer_kwargs: Any) -> Any:
            """Exclude the CPU's emulation of gsplat, whose kernels a real GPU would run."""
            saved_line_seconds = self.line_seconds.copy()
            rendering = rasterize(*rasterizer_args, **rasterizer_kwargs)
            self.line_seconds = saved_line_seconds
            self._last_launch_time = time.thread_time()
            return rendering

        self._last_launch_time = time.thread_time()
        with patch.object(machine.gsplat, "rasterization", rasterize_unprofiled), self:
            result = function(*args, **kwargs)
        self.line_seconds["the end of a call"] += time.thread_time() - self._last_launch_time
        return result


class ProfilingExecutor(ThreadPoolExecutor):
    """A map builder's kernel-launching thread, which profiles all that it runs."""

    def __init__(self) -> None:
        super().__init__(max_workers=1)
        self.profiler = HostWorkProfiler()

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        """Schedule `function` under the profiler."""
        return super().submit(self.profiler.run_profiled, function, *args, **kwargs)


def main(viewpoint: Path | None = None) -> None:
    """Print the counts for both training phases of `base`, and optionally for one map.

    Args:
        viewpoint: A data directory, whose first viewpoint is mapped with the default preset.
    """
    prepare_process()
    # Simulated GPU memory is host memory. A real GPU's host would neither return it to the system nor garbage-collect
    # its wrappers, so those costs are disabled.
    for parameter, value in {M_TRIM_THRESHOLD: -1, M_MMAP_MAX: 0, M_ARENA_MAX: 1}.items():
        ctypes.CDLL(None).mallopt(parameter, value)
    gc.disable()
    machine.install_simulated_gpu()

    trainer = make_random_trainer(PRESETS["base"], CUDA)
    trainer.train_step()  # warm-up
    columns = {}
    for header, is_pretraining in (("Pretraining step", True), ("DAgger step", False)):
        trainer.state.pretraining = is_pretraining
        columns[header] = machine.trace_train_step(trainer)
    if viewpoint:
        columns["One viewpoint"] = _profile_map(viewpoint)
    print(format_markdown_table(columns))


def _profile_map(data_directory: Path) -> dict[str, float]:
    """Print the source lines with the longest host-side work before them, and return the counts."""
    panorama = read_sample_panorama(data_directory)
    builder = MapWorker(MapBuildSpec.from_config(MapConfig()), "cuda", 1).builder
    with ProfilingExecutor() as executor:
        builder = replace(builder, gpu_executor=executor)
        builder.build_maps([panorama])  # warm-up
        GPU.reset()
        executor.profiler.line_seconds.clear()
        builder.build_maps([panorama])
    line_seconds = executor.profiler.line_seconds
    for line in sorted(line_seconds, key=line_seconds.__getitem__, reverse=True)[:PRINTED_LINE_COUNT]:
        print(f"{1e3 * line_seconds[line]:5.1f} ms before {line}")
    return {
        "kernels": GPU.kernels.total(),
        "waits": GPU.waits.total(),
        "Other work on the launching thread, ms": 1e3 * sum(line_seconds.values()),
    }


if __name__ == "__main__":
    tyro.cli(main)
