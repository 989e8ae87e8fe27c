"""`gsvln demo`: the whole pipeline on synthetic data."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from gsvln.jobs.cli.command import Command
from gsvln.jobs.cli.settings import Option


@dataclass(frozen=True, kw_only=True)
class Demo(Command):
    """Generate synthetic houses, then build maps, train and evaluate on them."""

    output_directory: Annotated[Path, Option(key="out")] = Path("out/demo")
    """Directory for the generated data, the maps and the runs."""

    def run(self) -> None:
        from gsvln.jobs.demo.pipeline import run_demo

        print(run_demo(self.output_directory))
