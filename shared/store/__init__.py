"""Shards: one checksummed HDF5 file per scan. docs/shard-format.md describes the layout."""

from gsvln.shared.store.reader import IMPORTED, CorruptShardError, Shard, list_tiers
from gsvln.shared.store.writer import TierData, write_shard

__all__ = ["IMPORTED", "CorruptShardError", "Shard", "TierData", "list_tiers", "write_shard"]
