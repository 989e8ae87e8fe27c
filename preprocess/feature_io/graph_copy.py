"""Copies a custom building's graph along with shards that are derived from its maps."""

import logging
from pathlib import Path

from gsvln.shared.data import DataDirectory, get_generated_graph_directory
from gsvln.shared.files import hash_file, write_atomically

log = logging.getLogger(__name__)


def copy_custom_graph(maps: Path, output_directory: Path, scan: str) -> None:
    """Copy the graph stored beside `maps`, if there is one. An earlier copy is replaced only if it is unedited.

    Args:
        maps: Directory of the source shards.
        output_directory: Directory of the derived shards.
        scan: Scan whose graph is copied.
    """
    source = DataDirectory(connectivity_dir=get_generated_graph_directory(maps)).get_graph_path(scan)
    if not source.exists():
        return
    destination = get_generated_graph_directory(output_directory) / source.name
    checksum_path = destination.with_name(f".{destination.name}.copied-sha256")
    source_checksum = hash_file(source).encode()
    copied_checksum = checksum_path.read_bytes() if checksum_path.exists() else None
    destination_checksum = hash_file(destination).encode() if destination.exists() else None
    if destination_checksum not in (None, source_checksum, copied_checksum):
        log.warning("%s was edited, so it is kept. To replace it with %s, delete it and repeat.", destination, source)
        return
    if destination_checksum != source_checksum:
        with write_atomically(destination) as temporary_path:
            temporary_path.write_bytes(source.read_bytes())
    if copied_checksum != source_checksum:
        with write_atomically(checksum_path) as temporary_path:
            temporary_path.write_bytes(source_checksum)
