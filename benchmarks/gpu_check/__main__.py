"""Runs every check in a separate process, so that a failure or crash stops no other check, and writes one report."""

import argparse
import importlib.util
import os
import subprocess
import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO


@dataclass(frozen=True)
class Check:
    """A function that takes a device, and returns Markdown or raises."""

    import_path: str
    required_libraries: tuple[str, ...] = ()  # besides PyTorch


CHECKS = {
    "machine": Check("benchmarks.gpu_check.machine:describe_machine"),
    "kernels": Check("benchmarks.gpu_check.machine:compile_kernels", ("gsplat",)),
    "gpu_tests": Check("benchmarks.gpu_check.machine:run_gpu_tests", ("gsplat", "pytest", "hypothesis")),
    "timed_fit": Check("benchmarks.gpu_check.maps:time_reconstruction", ("gsplat",)),
    "whole_map": Check(
        "benchmarks.gpu_check.maps:time_map_pipeline", ("gsplat", "transformers", "open_clip", "huggingface_hub")
    ),
    "training_step": Check("benchmarks.gpu_check.training:time_training", ("transformers", "h5py", "tensorboard")),
}
CHECK_SCRIPT = """
import pkgutil, sys, torch
from gsvln.jobs.process import prepare_process
from gsvln.shared.errors import UserError

prepare_process()
try:
    print(pkgutil.resolve_name(sys.argv[1])(torch.device(sys.argv[2])))
except UserError as error:
    sys.exit(str(error))
"""
REPOSITORY_ROOT = Path(__file__).parents[2]


def run_checks(checks: Mapping[str, Check], device: str, report_path: Path) -> bool:
    """Run `checks` on `device`, and return whether all of them ran and passed.

    The report is written to `report_path` line by line, so that it survives preemption of the machine.
    """
    report_path.parent.mkdir(parents=True, exist_ok=True)
    statuses = {}
    with report_path.open("w") as report:
        for name, check in checks.items():
            _write_line(report, f"\n## {name}\n")
            statuses[name] = _run_check(check, device, report)
        _write_line(report, "\n## Summary\n")
        for name, status in statuses.items():
            _write_line(report, f"- {name}: {status}")
    return all(status.startswith("passed") for status in statuses.values())


def _run_check(check: Check, device: str, report: TextIO) -> str:
    """Run `check` in a subprocess, copy its output to `report`, and return its status."""
    missing_libraries = [name for name in check.required_libraries if not importlib.util.find_spec(name)]
    if missing_libraries:
        return f"NOT RUN: {', '.join(missing_libraries)} missing"
    start_time = time.monotonic()
    with subprocess.Popen(
        [sys.executable, "-u", "-X", "faulthandler", "-c", CHECK_SCRIPT, check.import_path, device],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        cwd=REPOSITORY_ROOT,
        env=os.environ | {"HF_HUB_OFFLINE": "1"},
    ) as process:
        assert process.stdout
        for line in process.stdout:
            _write_line(report, line.rstrip())
    status = f"FAILED with status {process.returncode}" if process.returncode else "passed"
    return f"{status} in {time.monotonic() - start_time:.0f} s"


def _write_line(report: TextIO, text: str) -> None:
    """Write `text` to stdout and `report`. The home directory is redacted, since users share the report."""
    for stream in (sys.stdout, report):
        print(text.replace(str(Path.home()), "~"), file=stream, flush=True)


def main() -> int:
    """Run the checks that the command line selects, and return the exit status."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu", action="store_true", help="run the checks on the CPU")
    parser.add_argument("--only", choices=CHECKS, nargs="+", default=list(CHECKS), help="the checks to run")
    parser.add_argument("--out", type=Path, default=Path("out/gpu-check.md"), help="the path of the report")
    arguments = parser.parse_args()
    checks = {name: CHECKS[name] for name in arguments.only}
    report_path = Path(os.path.expandvars(arguments.out)).expanduser()
    has_passed = run_checks(checks, "cpu" if arguments.cpu else "cuda", report_path)
    print(f"\nWrote the report to {report_path}. To share your results, send us that file.")
    return 0 if has_passed else 1


if __name__ == "__main__":
    sys.exit(main())
