"""The records of all viewpoints, loaded once into tensors, from which a rollout gathers its current viewpoints."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Int, Shaped
from torch import Tensor

from gsvln.navigator.data.custom_records import is_custom_record, load_custom_record
from gsvln.navigator.data.episodes import NO_OBJECT
from gsvln.shared.graphs import Graph
from gsvln.shared.records import TIERS, Objects, Record
from gsvln.shared.records.tokens import Views2d
from gsvln.shared.store import Shard, list_tiers
from gsvln.shared.store.directory import get_shard_path, open_shards

MAX_GPU_MEMORY_FRACTION = 0.5  # of the free memory; a larger store stays on the CPU

RecordType = type[Record]
"""A type of record, such as `InstanceTokens`."""


@dataclass(frozen=True)
class ViewpointFeatures:
    """The records of a batch of viewpoints, indexed by record type. Every tensor has one row for each viewpoint."""

    records: dict[RecordType, Any]
    valid: dict[RecordType, Bool[Tensor, "row item"]]  # the padding masks of the variable-length records

    def __getitem__[R: Record](self, record_type: type[R]) -> R:
        return self.records[record_type]


@dataclass(frozen=True)
class FeatureStore:
    """The records of all nodes of a `BatchedNavGraph`.

    A fixed-size record has one row for each node. A variable-length record has one row for each item, followed by a
    row of zeros that serves as padding, and `offsets` delimits the rows of each node.
    """

    records: dict[RecordType, Any]
    offsets: dict[RecordType, Int[Tensor, " node+1"]]

    def gather_features(self, nodes: Int[Tensor, " row"]) -> ViewpointFeatures:
        """Gather the records of `nodes` onto their device. No other path leads from the store to a policy."""
        store_nodes = nodes.to(self._device)
        records = {}
        masks = {}
        for record_type, record in self.records.items():
            rows = store_nodes
            if record_type in self.offsets:
                rows, mask = self._get_item_rows(record_type, store_nodes)
                masks[record_type] = mask.to(nodes.device)
            records[record_type] = record.map_arrays(partial(_select_rows, rows=rows, device=nodes.device))
        return ViewpointFeatures(records, masks)

    def gather_object_ids(self, nodes: Int[Tensor, " row"]) -> Int[Tensor, "row object"]:
        """Gather the ids of REVERIE's objects that are visible from `nodes`, padded with `NO_OBJECT`."""
        rows, mask = self._get_item_rows(Objects, nodes.to(self._device))
        object_ids = _select_rows(self.records[Objects].ids, rows, nodes.device).long()
        return object_ids.where(mask.to(nodes.device), NO_OBJECT)

    def _get_item_rows(
        self, record_type: RecordType, nodes: Int[Tensor, " row"]
    ) -> tuple[Int[Tensor, "row item"], Bool[Tensor, "row item"]]:
        """Return the padded row indices of the items of `nodes`, and their mask."""
        offsets = self.offsets[record_type]
        first_rows = offsets[nodes, None]  # [row 1]
        item_counts = offsets[nodes + 1, None] - first_rows
        # On a GPU, reading the batch's maximum would synchronize.
        max_item_count = self._max_item_counts[record_type] if nodes.is_cuda else int(item_counts.max())
        item_indices = torch.arange(max(max_item_count, 1), device=nodes.device)
        mask = item_indices < item_counts  # [row item]
        return (first_rows + item_indices).where(mask, offsets[-1]), mask

    @property
    def _device(self) -> torch.device:
        return self.records[Views2d].view_clip.device

    @cached_property
    def _max_item_counts(self) -> dict[RecordType, int]:
        return {record_type: int(offsets.diff().max()) for record_type, offsets in self.offsets.items()}


def load_feature_store(
    maps: Path,
    graphs: Sequence[Graph],
    record_types: Sequence[RecordType],
    device: torch.device,
    reduce: Callable[[Record], Record] = lambda record: record,
) -> FeatureStore:
    """Load records in their storage precision, which is half precision for features.

    Args:
        maps: The directory of the shards.
        graphs: The navigation graphs of the scans, whose nodes are numbered consecutively.
        record_types: The records to load.
        device: The device on which to keep the store, if it fits.
        reduce: A projection, such as PCA. It is applied scan by scan, which bounds the peak memory.
    """
    offsets = _read_offsets(maps, graphs, record_types)
    node_count = sum(len(graph.viewpoints) for graph in graphs)
    records: dict[RecordType, Any] = {}
    next_rows = dict.fromkeys(record_types, 0)
    for shard in open_shards(maps, [graph.scan for graph in graphs], list_tiers(record_types)):
        for record_type in record_types:
            scan_record = reduce(_read_scan_record(shard, record_type).map_arrays(torch.from_numpy))
            if record_type not in records:
                row_count = int(offsets[record_type][-1]) + 1 if record_type in offsets else node_count
                records[record_type] = scan_record.map_arrays(partial(_allocate_rows, row_count=row_count))
            first_row = next_rows[record_type]
            for name, scan_array in vars(scan_record).items():
                next_rows[record_type] = first_row + len(scan_array)
                getattr(records[record_type], name)[first_row : next_rows[record_type]] = scan_array

    byte_count = sum(array.nbytes for record in records.values() for array in vars(record).values())
    if device.type == "cuda" and byte_count < MAX_GPU_MEMORY_FRACTION * torch.cuda.mem_get_info(device)[0]:
        records = {key: record.map_arrays(lambda array: array.to(device)) for key, record in records.items()}
        offsets = {key: array.to(device) for key, array in offsets.items()}
    return FeatureStore(records, offsets)


def read_feature_dim(maps: Path, scan: str, with_objects: bool) -> int:
    """Read the largest feature dimension in the shard of `scan` in `maps`. Imported features may differ from the map's.

    REVERIE's objects count only if `with_objects`, because they may be added to a shard after a run is trained.
    """
    with Shard(get_shard_path(maps, scan)) as shard:
        return max(
            shard.read_array(tier, name, slice(1)).shape[-1]
            for tier in shard.tiers
            if with_objects or tier != Objects.tier
            for name, storage in TIERS[tier].get_storage_specs().items()
            if storage.embedding and name not in shard.list_missing_fields(TIERS[tier])
        )


def _read_scan_record(shard: Shard, record_type: RecordType) -> Record:
    if not is_custom_record(record_type):
        return shard.read_raw_record(record_type)
    record, _ = load_custom_record(shard, record_type)
    return record


def _read_offsets(
    maps: Path, graphs: Sequence[Graph], record_types: Sequence[RecordType]
) -> dict[RecordType, Int[Tensor, " node+1"]]:
    """Validate every shard against its graph, and return the offsets of the variable-length records over all scans."""
    item_counts: dict[RecordType, list[np.ndarray]] = defaultdict(lambda: [np.zeros(1, dtype=np.int64)])
    shards = open_shards(maps, [graph.scan for graph in graphs], list_tiers(record_types))
    for shard, graph in zip(shards, graphs, strict=True):
        shard.validate_graph(graph)
        for record_type in record_types:
            shard.validate_fields(record_type)
            offsets_name = record_type.get_offsets_name()
            if offsets_name is None:
                continue
            if is_custom_record(record_type):
                _, scan_counts = load_custom_record(shard, record_type)
            else:
                scan_counts = np.diff(shard.read_array(record_type.tier, offsets_name))
            item_counts[record_type].append(scan_counts)
    return {key: torch.from_numpy(np.concatenate(counts).cumsum()) for key, counts in item_counts.items()}


def _select_rows(
    array: Shaped[Tensor, "stored_row ..."], rows: Int[Tensor, "*batch"], device: torch.device
) -> Shaped[Tensor, "..."]:
    return array.index_select(0, rows.flatten()).unflatten(0, rows.shape).to(device)


def _allocate_rows(template: Shaped[Tensor, "_ ..."], row_count: int) -> Shaped[Tensor, "row ..."]:
    return template.new_zeros(row_count, *template.shape[1:])
