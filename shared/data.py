"""Locates the connectivity graphs, scans and annotations in the user's data directory."""

import difflib
import os
from collections.abc import Collection
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

from gsvln.shared.errors import UserError
from gsvln.shared.graph_io import read_graph
from gsvln.shared.graphs import Graph

GRAPH_SUFFIX = "_connectivity.json"


def get_generated_graph_directory(maps_directory: Path) -> Path:
    """Return the subdirectory of `maps_directory` where `gsvln maps` writes the graphs of custom buildings."""
    return maps_directory / "connectivity"


@dataclass(frozen=True)
class DataDirectory:
    """The data directory, with optional overrides of its subdirectories."""

    data: Path = Path("data")
    """Directory that contains connectivity/, scans/ and annotations/."""
    connectivity_dir: Path | None = None
    """Directory of the connectivity graphs, if not in the data directory."""
    scans_dir: Path | None = None
    """Directory of the Matterport3D scans, if not in the data directory or $MATTERPORT_DATA_DIR."""
    annotations_dir: Path | None = None
    """Directory of the R2R, R4R and REVERIE annotations, if not in the data directory."""

    def __str__(self) -> str:
        overrides = [str(path) for path in (self.connectivity_dir, self.annotations_dir) if path]
        return " and ".join([str(self.data), *overrides])

    @cached_property
    def connectivity(self) -> Path:
        """The directory of the connectivity graphs."""
        return self.connectivity_dir or self._find_subdirectory("connectivity", "R2R/connectivity")

    @cached_property
    def scans(self) -> Path:
        """The directory of the scans' images."""
        candidates = ["scans", "v1/scans", "v1_unzip_scans", "Matterport3D/v1_unzip_scans"]
        if matterport_directory := os.environ.get("MATTERPORT_DATA_DIR"):
            candidates.append(str(Path(matterport_directory).absolute()))
        return self.scans_dir or self._find_subdirectory(*candidates)

    @cached_property
    def scan_ids(self) -> list[str]:
        """The sorted ids of the scans that have a connectivity graph."""
        graph_paths = self.connectivity.glob(f"[!.]*{GRAPH_SUFFIX}")
        scan_ids = sorted(path.name.removesuffix(GRAPH_SUFFIX) for path in graph_paths)
        if not scan_ids:
            raise UserError(
                f"{self.connectivity} contains no <scan>{GRAPH_SUFFIX}. Get the graphs with `gsvln download` "
                "and the scans from Matterport3D, as docs/data.md describes, and pass their directory with "
                "--data, or make's DATA=. To try gsvln on generated houses, run `make demo`."
            )
        return scan_ids

    def annotations(self, dataset: str) -> Path:
        """Return the directory of the annotations of `dataset`. DUET's layout has one per dataset."""
        return self.annotations_dir or self._find_subdirectory("annotations", f"{dataset}/annotations")

    def graph(self, scan: str) -> Graph:
        """Return the navigation graph of `scan`, which is read once and cached."""
        if scan not in self._graph_cache:
            validate_known_id("scan", scan, self.scan_ids, self.connectivity)
            self._graph_cache[scan] = self._read_graph(scan)
        return self._graph_cache[scan]

    def get_graph_path(self, scan: str) -> Path:
        """Return the path of the connectivity file of `scan`."""
        return self.connectivity / f"{scan}{GRAPH_SUFFIX}"

    def to_absolute(self) -> Self:
        """Return a copy with absolute paths, for a process with another working directory."""
        return replace(self, **{name: path.absolute() for name, path in asdict(self).items() if path})

    def _read_graph(self, scan: str) -> Graph:
        return read_graph(self.get_graph_path(scan), scan)

    @cached_property
    def _graph_cache(self) -> dict[str, Graph]:
        return {}

    def _find_subdirectory(self, *names: str) -> Path:
        """Return the first of `names` that exists in the data directory, or the first of all if none does."""
        candidates = [self.data / name for name in names]
        return next((path for path in candidates if path.is_dir()), candidates[0])


@dataclass(frozen=True)
class PathOverrides:
    """Overrides of the data and maps that a run was trained on."""

    data: Path | None = None
    """Data directory. Defaults to the run's."""
    connectivity_dir: Path | None = None
    """Directory of the connectivity graphs, if not in the data directory."""
    annotations_dir: Path | None = None
    """Directory of the R2R, R4R and REVERIE annotations, if not in the data directory."""
    maps: Path | None = None
    """Maps directory. Defaults to the run's."""

    def to_absolute(self) -> Self:
        """Return a copy with absolute paths, for a process with another working directory."""
        return replace(self, **{name: path.absolute() for name, path in asdict(self).items() if path})


def validate_known_id(id_type: str, requested_id: str, known_ids: Collection[str], source: Path) -> None:
    """Raise `UserError`, with the closest match, unless `requested_id` is among `known_ids`.

    Args:
        id_type: What the id identifies, such as "scan" or "viewpoint".
        requested_id: The id that the user specified.
        known_ids: The valid ids.
        source: File or directory that `known_ids` were read from.
    """
    if requested_id not in known_ids:
        matches = difflib.get_close_matches(requested_id, known_ids, n=1)
        hint = f"Did you mean {matches[0]}?" if matches else "Check the id and the path."
        raise UserError(f"{source} has no {id_type} {requested_id}. {hint}")
