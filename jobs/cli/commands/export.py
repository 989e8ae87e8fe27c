"""`gsvln export`: maps in the formats of other programs."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from gsvln.jobs.cli.command import ClipOverride, Command, PositionalMaps
from gsvln.jobs.cli.settings import Option
from gsvln.shared.errors import UserError

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Export(Command):
    """Write maps for other programs: a 3DGS .ply, token-only shards, or view features for DUET and HAMT."""

    maps: PositionalMaps
    output_path: Annotated[Path, Option(key="out")]
    """Output file or, for tokens, output directory."""
    format: Literal["ply", "tokens", "features"] = "ply"
    """Output format."""
    scan: str | None = None
    """Export only this scan. A .ply requires it if the directory has several scans."""
    viewpoint: str | None = None
    """For a .ply, export one viewpoint instead of the merged scan."""
    objects: bool = False
    """For a .ply, label every Gaussian with its object id from `gsvln objects`. This loads the CLIP model."""
    columns: tuple[Literal["2d", "map", "geometry"], ...] = ("2d",)
    """For features, what to concatenate: the 2D view features, the map's view level, and its nine geometric values."""
    clip: ClipOverride = None
    overwrite: bool = False
    """Replace an existing output."""

    def __post_init__(self) -> None:
        if self.format != "ply":
            self.reject_settings("viewpoint", "objects", reason="without --format ply")
        if self.format != "features":
            self.reject_settings("columns", reason="without --format features")
        if not self.objects:
            self.reject_settings("clip", reason="without --objects")
        if not self.columns:
            raise UserError("--columns must name at least one of 2d, map and geometry, got none.")

    def run(self) -> None:
        from gsvln.preprocess.feature_io.exporter import Exporter

        exporter = Exporter(self.maps, self.scan, self.output_path, self.overwrite)
        if self.format == "ply":
            exporter.export_ply(self.viewpoint, self.objects, self.clip)
        elif self.format == "tokens":
            exporter.export_tokens()
        else:
            column_count = exporter.export_features(self.columns)
            log.info("Each view has %d columns.", column_count)
        log.info("Wrote %s.", self.output_path)
