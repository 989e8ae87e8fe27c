"""`gsvln query`: open-vocabulary object search."""

from dataclasses import asdict, dataclass
from typing import Annotated

from gsvln.jobs.cli.command import ClipOverride, Command, JsonOutput, LabelFile, PositionalMaps
from gsvln.jobs.cli.settings import Option
from gsvln.jobs.formatting import format_matches, print_result


@dataclass(frozen=True, kw_only=True)
class Query(Command):
    """Find the objects that best match a text, or report that none matches."""

    maps: PositionalMaps
    text: Annotated[str, Option(positional=True)]
    """Description of the object, such as "a red sofa"."""
    scan: str | None = None
    """Search only this scan."""
    viewpoint: str | None = None
    """Search only this viewpoint."""
    top: int = 5
    """Number of matches to print."""
    label_file: LabelFile = None
    clip: ClipOverride = None
    json: JsonOutput = False

    def run(self) -> None:
        from gsvln.jobs.api import Maps
        from gsvln.preprocess.query.labels import read_labels

        labels = read_labels(self.label_file) if self.label_file else None
        matches = Maps(self.maps, self.clip).query(self.text, self.scan, self.viewpoint, self.top, labels)
        print_result([asdict(match) for match in matches], self.json, format_matches)
