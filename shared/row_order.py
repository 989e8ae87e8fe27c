"""Number a graph's nodes in the row order of its shard, so that the order of a connectivity file has no effect.

Node indices select shard rows, order the candidates, and enter the fingerprints that runs record. A shard stores the
order in which it was built, so adopting that order keeps all three unchanged when the file is reordered.
"""

from contextlib import suppress
from dataclasses import dataclass, fields
from pathlib import Path

from gsvln.shared.data import DataDirectory
from gsvln.shared.errors import UserError
from gsvln.shared.graphs import Graph
from gsvln.shared.store.directory import open_shard


@dataclass(frozen=True, kw_only=True)
class ShardOrderedData(DataDirectory):
    """A data directory whose graphs have the row order of the shards in `maps`."""

    maps: Path

    def _read_graph(self, scan: str) -> Graph:
        return align_graph(super()._read_graph(scan), self.maps)


def align_data(data: DataDirectory, maps_directory: Path) -> ShardOrderedData:
    """Return `data` with `align_graph` applied to every graph. Call this before reading episodes, which store indices.

    Args:
        data: The data directory with the connectivity files.
        maps_directory: The directory of the shards that will be read with these graphs.
    """
    paths = {field.name: getattr(data, field.name) for field in fields(DataDirectory)}
    return ShardOrderedData(**paths, maps=maps_directory)


def align_graph(graph: Graph, maps_directory: Path) -> Graph:
    """Return `graph` with its nodes in the row order of its shard.

    The graph is returned unchanged if the shard is missing, is unreadable or has other viewpoints. The code that
    reads or rebuilds the shard reports those cases.

    Args:
        graph: A graph in any node order.
        maps_directory: The directory that contains the scan's shard.
    """
    shard_viewpoints: list[str] = []
    with suppress(UserError, OSError), open_shard(maps_directory, graph.scan) as shard:
        shard_viewpoints = shard.viewpoints
    if sorted(shard_viewpoints) != sorted(graph.viewpoints):
        return graph
    graph.validate_column_order(shard_viewpoints)
    return graph.reorder_nodes(shard_viewpoints)
