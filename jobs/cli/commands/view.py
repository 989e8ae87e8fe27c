"""`gsvln view`: the interactive 3D viewer."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from gsvln.jobs.cli.command import ClipOverride, Command, PositionalMaps, TrustedPlugins, validate_trusted_plugins
from gsvln.jobs.cli.settings import Option
from gsvln.shared.data import PathOverrides
from gsvln.shared.errors import UserError

MAX_PORT = 65535


@dataclass(frozen=True, kw_only=True)
class View(Command):
    """Explore maps in a browser, colour them by a text query, and replay a run's trajectories."""

    maps: PositionalMaps
    scan: str | None = None
    """Scan to show first."""
    viewpoint: str | None = None
    """Viewpoint to show first. By default the whole scan."""
    run_path: Annotated[Path | None, Option(key="run")] = None
    """Run whose trajectories to replay."""
    split: str = "val_unseen"
    """Split of those trajectories."""
    data: Path | None = None
    """Data directory, for the edges of the graph. By default the run's, or else data/ if it exists."""
    connectivity_dir: Path | None = None
    """Directory of the connectivity graphs, if it is not in the data directory."""
    annotations_dir: Path | None = None
    """Directory of the split's annotations, if it is not in the data directory."""
    clip: ClipOverride = None
    trust: TrustedPlugins = ()
    port: int = 8080
    """Port on localhost. If it is in use, the next free port is taken."""

    def __post_init__(self) -> None:
        validate_trusted_plugins(self.trust)
        if not 1 <= self.port <= MAX_PORT:
            raise UserError(f"--port must be between 1 and {MAX_PORT}, got {self.port}.")
        if self.run_path is None:
            self.reject_settings("split", "annotations_dir", "trust", reason="without --run")

    def run(self) -> None:
        from gsvln.jobs.api import Maps
        from gsvln.jobs.viewer.server import serve_viewer

        overrides = PathOverrides(self.data, self.connectivity_dir, self.annotations_dir, self.maps)
        maps = Maps(self.maps, self.clip)
        serve_viewer(maps, self.scan, self.viewpoint, self.run_path, self.split, overrides, self.port, self.trust)
