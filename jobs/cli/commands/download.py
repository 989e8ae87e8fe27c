"""`gsvln download`: the public data and pretrained models."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from gsvln.jobs.cli.command import Command
from gsvln.shared.errors import UserError

Part = Literal["graphs", "r2r", "reverie", "models", "paper-models"]


@dataclass(frozen=True, kw_only=True)
class Download(Command):
    """Download the public graphs, annotations and models, and explain how to get the rest."""

    data: Path = Path("data")
    """Data directory to download into."""
    parts: tuple[Part, ...] = ("graphs", "r2r", "reverie", "models")
    """What to download. paper-models are the models of the paper presets."""
    mirror: str = "https://github.com"
    """Server of <owner>/<repository>/archive/<commit>.tar.gz. For the models, set $HF_ENDPOINT."""

    def __post_init__(self) -> None:
        if not self.parts:
            raise UserError("--parts must name at least one part, got none.")
        if all(part.endswith("models") for part in self.parts):
            self.reject_settings("mirror", reason="on models, whose server is $HF_ENDPOINT")

    def run(self) -> None:
        from gsvln.jobs.download import MANUAL_DOWNLOAD_HINT, download_parts

        download_parts(self.data, self.parts, self.mirror)
        print(MANUAL_DOWNLOAD_HINT.format(data=self.data))
