"""Maps the values of `--source` to their `PanoramaSource` classes."""

from gsvln.preprocess.config import MapConfig
from gsvln.preprocess.sources.base import PanoramaSource
from gsvln.preprocess.sources.equirect_source import EquirectSource
from gsvln.preprocess.sources.matterport_source import MatterportSource
from gsvln.preprocess.sources.mattersim_source import MatterSimSource
from gsvln.shared.data import DataDirectory

SOURCES: dict[str, type[PanoramaSource]] = {
    "matterport": MatterportSource,
    "mattersim": MatterSimSource,
    "equirect": EquirectSource,
}


def create_source(data: DataDirectory, config: MapConfig) -> PanoramaSource:
    """Return the source that `config.source` names, for the directory `data`."""
    return SOURCES[config.source](data, config)
