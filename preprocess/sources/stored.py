"""Reads the input photograph of a viewpoint that is stored in a shard."""

from typing import TYPE_CHECKING

from gsvln.preprocess.config import MapConfig
from gsvln.preprocess.sources.registry import SOURCES
from gsvln.shared.data import DataDirectory
from gsvln.shared.errors import UserError
from gsvln.shared.records import Tokens
from gsvln.shared.store import Shard

if TYPE_CHECKING:
    from gsvln.preprocess.panorama import Panorama


def read_stored_panorama(shard: Shard, viewpoint: str, data: DataDirectory) -> "Panorama | None":
    """Decode the colour panorama that a viewpoint's map was built from.

    Args:
        shard: The scan's shard, which records the source and the hashes of the images.
        viewpoint: The viewpoint's id.
        data: The directory of the images.

    Returns:
        The panorama without depth, or None if its files are missing, unreadable or changed since the map was built.
    """
    source_name = shard.read_settings(Tokens.tier).get("source", MapConfig.source)
    if source_name not in SOURCES:  # Proxy features have no images.
        return None
    source = SOURCES[source_name](data, MapConfig(source=source_name))
    try:
        panorama, files = source.read_stored_colour(shard, viewpoint)
    except (UserError, OSError):
        return None
    recorded_hashes = shard.read_notes(Tokens.tier)[shard.get_row_index(viewpoint)].get("inputs", {})
    is_unchanged = all(recorded_hashes.get(name, digest) == digest for name, digest in files.get_hashes().items())
    return panorama if is_unchanged else None
