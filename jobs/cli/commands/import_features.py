"""`gsvln import`: shards from precomputed features."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from gsvln.jobs.cli.command import Command, Scans, validate_count
from gsvln.jobs.cli.settings import Option
from gsvln.shared.data import DataDirectory

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Import(Command):
    """Create shards from precomputed view or object features."""

    file: Annotated[Path, Option(positional=True)]
    """DUET's or HAMT's .hdf5 of view or object features, or MatterSim's .tsv."""
    data_paths: DataDirectory = DataDirectory()
    output_directory: Annotated[Path, Option(key="out")] = Path("maps")
    """Directory for the shards. Object features are added to the view features that were imported there."""
    scans: Scans = "all"
    with_maps: Path | None = None
    """Shards built by `gsvln maps`, whose map levels are combined with the imported view features."""
    width: int | None = None
    """Number of leading columns that are features. By default all, except 1,000 trailing class logits."""
    clip: str | None = None
    """The open_clip model that produced the features, if any. Enables word matching."""
    overwrite: bool = False
    """Replace previously imported features."""
    dtype: Literal["float16", "float32", "float64"] | None = None
    """Type of the values in a .tsv. By default it is inferred from their bit patterns."""

    def __post_init__(self) -> None:
        validate_count("--width", self.width)

    def run(self) -> None:
        from gsvln.jobs.scans import select_scans
        from gsvln.preprocess.feature_io.importer import ImportJob
        from gsvln.shared.boxes import BoxAnnotations
        from gsvln.shared.row_order import align_data

        directory = self.output_directory
        data = align_data(self.data_paths, self.with_maps or directory)
        graphs = [data.graph(scan) for scan in select_scans(data, self.scans)]
        boxes = BoxAnnotations(self.data_paths)
        job = ImportJob(graphs, boxes, directory, self.width, self.clip, self.with_maps, self.overwrite, self.dtype)
        job.import_file(self.file)
        log.info("%s holds the features of %s for %d scan(s).", directory, self.file, len(graphs))
