"""`gsvln doctor`: checks of the installation, the data and the shards."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, ClassVar

from gsvln.jobs.cli.command import Command, Scans
from gsvln.jobs.cli.settings import Option, Values
from gsvln.jobs.cli.stored_values import read_shard_values
from gsvln.preprocess.config import PRESETS, MapConfig
from gsvln.shared.data import DataDirectory


@dataclass(frozen=True, kw_only=True)
class Doctor(Command):
    """List missing or corrupt inputs and how to fix them, and estimate the time and disk space of `make maps`."""

    PRESETS: ClassVar = PRESETS

    data_paths: DataDirectory = DataDirectory()
    maps: Path | None = None
    """Directory of shards to check as well. Their settings are the defaults."""
    scans: Scans = "all"
    no_forecast: bool = False
    """Skip the estimate, which builds the maps of two viewpoints to time them."""
    preset: Annotated[str | None, Option(choices=tuple(PRESETS))] = None
    """Defaults of the map settings. Replaces the settings of the shards."""
    config: MapConfig = MapConfig()

    @classmethod
    def read_stored_values(cls, explicit_values: Values) -> Values:
        return read_shard_values(explicit_values.get("maps"), explicit_values)

    def run(self) -> int:
        from gsvln.jobs.diagnostics import Diagnostics

        diagnostics = Diagnostics(self.data_paths, self.scans, self.maps, self.config)
        problem_count = 0
        for problem in diagnostics.find_problems():
            problem_count += 1
            print(f"problem: {problem}", flush=True)
        for note in diagnostics.notes:
            print(f"note: {note}")
        if not self.no_forecast:
            print(f"forecast: {diagnostics.estimate_cost()}")
        noun = "problem" if problem_count == 1 else "problems"
        print(f"{problem_count or 'No'} {noun} found.")
        return int(problem_count > 0)
