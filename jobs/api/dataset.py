"""`gsvln.TokenDataset`: the maps' tokens as a PyTorch dataset, for training other models."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset

from gsvln.shared.data import validate_known_id
from gsvln.shared.errors import UserError
from gsvln.shared.pooling import compute_pooling_weights
from gsvln.shared.records import Gaussians, Objects, Record
from gsvln.shared.records.tokens import LEVELS, LevelTokens, Views2d
from gsvln.shared.store import Shard, list_tiers
from gsvln.shared.store.directory import list_scans, open_shard, open_shards

OBJECT_LEVEL = "object"
DEPTH_DEPENDENT_SUFFIXES = ("_geometry", "_centres_m")  # Fields that are NaN where depth is missing.

Item = dict[str, Any]


class TokenDataset(Dataset[Item]):
    """A dataset with an item per viewpoint. It has no open files and no cache, so it is safe with any worker count.

    An item has `scan`, `viewpoint`, and a tensor for every field of the levels, with NaN replaced by 0. A field named
    `*_geometry` or `*_centres_m` also has `<field>_measured`, which is False where it was NaN. A level with a variable
    number of rows also has `<level>_mask`, which is False where `collate` padded it.

    Args:
        maps: Directory of the shards.
        scans: The scans to include. By default, all.
        levels: Any of "2d", the keys of `LEVELS`, and "object" for REVERIE's objects. By default, "2d" and the levels
            that all of these shards store. A requested level that is newer than a shard is pooled from the shard's
            Gaussians on every read. If it has none, that raises `UserError`.
    """

    def __init__(
        self, maps: str | Path, scans: Sequence[str] | None = None, levels: Sequence[str] | None = None
    ) -> None:
        if isinstance(scans, str):
            raise UserError(f"scans must be a list of scan ids, got {scans!r}.")
        self.maps = Path(maps).absolute()
        self._record_types = _select_record_types(levels)
        self.keys: list[tuple[str, str]] = []
        """The scan and the viewpoint of every item."""

        available_scans = list_scans(self.maps)
        tiers = list_tiers(list(self._record_types.values()))
        for shard in open_shards(self.maps, available_scans if scans is None else scans, tiers):
            self.keys += [(shard.scan, viewpoint) for viewpoint in shard.viewpoints]
            for level, record_type in list(self._record_types.items()):
                if levels is None and shard.list_missing_fields(record_type):
                    del self._record_types[level]
                elif Gaussians.tier not in shard.tiers:
                    shard.validate_fields(record_type)
        self.levels = tuple(self._record_types)
        self._scans = {scan for scan, _ in self.keys}

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, index: int | tuple[str, str]) -> Item:
        """Read the item at `index`, which is a position in `keys` or a (scan, viewpoint) pair."""
        scan, viewpoint = index if isinstance(index, tuple) else self.keys[index]
        validate_known_id("scan", scan, self._scans, self.maps)
        item: Item = {"scan": scan, "viewpoint": viewpoint}
        with open_shard(self.maps, scan) as shard:
            for level, record_type in self._record_types.items():
                item |= _convert_record(level, _load_record(shard, record_type, viewpoint))
        return item

    @staticmethod
    def collate(items: Sequence[Item]) -> Item:
        """Batch `items`, padding variable-length tensors with zeros and their masks with False."""
        return {name: _collate_values([item[name] for item in items]) for name in items[0]}


def _select_record_types(levels: Sequence[str] | None) -> dict[str, type[Record]]:
    record_types: dict[str, type[Record]] = {"2d": Views2d, **LEVELS}
    if levels is None:
        return record_types
    record_types[OBJECT_LEVEL] = Objects
    if isinstance(levels, str) or not set(levels) <= record_types.keys():
        raise UserError(f"levels must be a list of {', '.join(record_types)}, got {levels!r}.")
    return {level: record_types[level] for level in levels}


def _load_record(shard: Shard, record_type: type[Record], viewpoint: str) -> Record:
    """Read a record, or pool it as `gsvln maps` would if it is a level that `shard` lacks."""
    if issubclass(record_type, LevelTokens) and shard.list_missing_fields(record_type):
        scene = compute_pooling_weights(shard.gaussians(viewpoint), shard.semantics(viewpoint))
        return record_type.pool(scene).round_to_storage()
    return shard.read_record(record_type, viewpoint)


def _convert_record(level: str, record: Record) -> Item:
    """Return the fields of `record` as tensors without NaN, and their masks."""
    prefix = "object_" if level == OBJECT_LEVEL else ""
    tensors = {prefix + name: torch.as_tensor(array) for name, array in vars(record).items()}
    item = {name: tensor.nan_to_num(0, 0, 0) for name, tensor in tensors.items()}
    for name, tensor in tensors.items():
        if name.endswith(DEPTH_DEPENDENT_SUFFIXES):
            item[f"{name}_measured"] = tensor.isfinite()
    if record.get_offsets_name():
        [row_count] = {len(tensor) for tensor in tensors.values()}
        item[f"{level}_mask"] = torch.ones(row_count, dtype=torch.bool)
    return item


def _collate_values(values: list[Any]) -> Any:
    if not torch.is_tensor(values[0]):
        return values
    return pad_sequence(values, batch_first=True) if values[0].ndim else torch.stack(values)
