"""`gsvln speak`: synthetic instructions for data augmentation."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from gsvln.jobs.cli.command import ClipOverride, Command
from gsvln.jobs.cli.settings import Option
from gsvln.navigator.config import SpeakerConfig
from gsvln.navigator.environment.tasks import TASKS
from gsvln.shared.data import DataDirectory

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Speak(Command):
    """Train a speaker and generate instructions for new paths in the training scans, for `gsvln train --augment`."""

    output_file: Annotated[Path, Option(key="out")]
    """A new .jsonl file."""
    data_paths: DataDirectory = DataDirectory()
    maps: Path = Path("maps")
    """Directory of shards."""
    task: Literal["r2r", "reverie"] = "r2r"
    """Dataset whose instructions the speaker imitates."""
    clip: ClipOverride = None
    config: SpeakerConfig = SpeakerConfig()

    def run(self) -> None:
        from gsvln.jobs.speak import generate_instructions
        from gsvln.shared.row_order import align_data

        path = self.output_file
        data = align_data(self.data_paths, self.maps)
        generate_instructions(data, self.maps, TASKS[self.task], path, self.config, self.clip)
        log.info("Wrote %d instructions. Train on them with `gsvln train --augment %s`.", self.config.count, path)
