"""A user's `LevelTokens` records, which no shard stores: they are pooled from the Gaussians on loading, and cached."""

import inspect
import logging
from collections.abc import Sequence
from dataclasses import fields
from typing import Any

import numpy as np

from gsvln.navigator.plugins import hash_source
from gsvln.shared.cache import load_or_compute
from gsvln.shared.errors import UserError
from gsvln.shared.pooling import compute_pooling_weights
from gsvln.shared.records import Gaussians, Objects, Record, Semantics, Tokens
from gsvln.shared.records.tokens import LevelTokens, Views2d
from gsvln.shared.store import Shard
from gsvln.shared.version import get_code_version

log = logging.getLogger(__name__)

ROW_COUNTS = ".row_counts"  # in a cache entry; no field can have this name


def is_custom_record(record_type: type[Record]) -> bool:
    """Return whether `record_type` is a level's record that shards do not store."""
    return issubclass(record_type, LevelTokens) and not issubclass(Tokens, record_type)


def validate_record_types(description: str, record_types: Any) -> None:
    """Raise `UserError` unless `record_types`, the attribute named by `description`, are records of a navigator."""
    if not isinstance(record_types, (tuple, list)):
        raise UserError(f"{description} must be a tuple of record types, as in (InstanceTokens,), got {record_types}.")
    for record_type in record_types:
        if not (inspect.isclass(record_type) and issubclass(record_type, (LevelTokens, Objects))):
            raise UserError(f"{description} must list subclasses of LevelTokens, got {record_type!r}.")
        name = f"{record_type.__name__} in {description}"
        if inspect.isabstract(record_type):
            raise UserError(f"{name} must define the static method pool(scene).")
        specs = [field.metadata.get("storage") for field in fields(record_type)]
        if not specs or None in specs:
            raise UserError(f'{name} must be a @dataclass(frozen=True) whose fields all default to stored("f2", ...).')
        storage_specs = record_type.get_storage_specs().values()
        if len({spec.offsets for spec in storage_specs}) > 1:
            raise UserError(f"the fields of {name} must all have the same `offsets`. Split it into several records.")
        if is_custom_record(record_type) and any(spec.optional for spec in storage_specs):
            raise UserError(f"{name} is pooled on loading, so its fields cannot be optional. Remove optional=True.")


def validate_distinct_fields(record_types: Sequence[type[Record]]) -> None:
    """Raise `UserError` if two of `record_types` have an embedding field of the same name, which names its PCA."""
    owners: dict[tuple[str, str], type[Record]] = {}
    for record_type in record_types:
        for name, spec in record_type.get_storage_specs().items():
            if spec.embedding and owners.setdefault((record_type.tier, name), record_type) is not record_type:
                first_name = owners[record_type.tier, name].__name__
                raise UserError(f"{first_name} and {record_type.__name__} both have the field {name}. Rename one.")


def pool_record(record_type: Any, gaussians: Gaussians, semantics: Semantics) -> dict[str, np.ndarray]:
    """Pool the custom `record_type` from one viewpoint's `gaussians` and `semantics`, into arrays as stored."""
    record = record_type.pool(compute_pooling_weights(gaussians, semantics))
    if not isinstance(record, record_type):
        raise UserError(f"{record_type.__name__}.pool must return its own type, got {type(record).__name__}.")
    return record.encode()


def load_custom_record(shard: Shard, record_type: type[Record]) -> tuple[Record, np.ndarray]:
    """Load the custom `record_type` for all viewpoints of `shard`, from the cache or by pooling.

    Returns:
        The record, laid out like `Shard.read_raw_record`, and the number of its rows that each viewpoint has.
    """
    if Gaussians.tier not in shard.tiers:
        raise UserError(
            f"{record_type.__name__} is pooled from the Gaussians, and {shard.path} has none. "
            "Use maps that `gsvln maps` built, and not an export of their tokens or imported features."
        )
    key = {
        "record": [record_type.__qualname__, hash_source(record_type)],
        "code": get_code_version()["source"],
        "gaussians": [shard.read_attribute(Gaussians.tier, name) for name in ("fingerprint", "inputs_fingerprint")],
        "tokens": shard.hash_records([Views2d]),  # the whole tier, which changes with the Gaussians or semantics
    }
    arrays = load_or_compute("level", key, lambda: _pool_shard(shard, record_type))
    row_counts = arrays.pop(ROW_COUNTS)
    return record_type(**arrays), row_counts


def _pool_shard(shard: Shard, record_type: type[Record]) -> dict[str, np.ndarray]:
    log.info("Pooling %s for the scan %s. The result is cached.", record_type.__name__, shard.scan)
    records = [
        pool_record(record_type, shard.gaussians(viewpoint), shard.semantics(viewpoint))
        for viewpoint in shard.viewpoints
    ]
    has_offsets = record_type.get_offsets_name() is not None
    arrays: dict[str, np.ndarray] = {}
    for name in record_type.get_storage_specs():
        parts = [np.atleast_1d(record[name]) if has_offsets else record[name][None] for record in records]
        row_counts = np.array([len(part) for part in parts])
        shapes = sorted({part.shape[1:] for part in parts})
        if len(shapes) > 1:
            raise UserError(
                f"{record_type.__name__}.{name} has the shapes {shapes[0]} and {shapes[1]} in the scan {shard.scan}. "
                'Only the first axis may vary between viewpoints, and only with stored(..., offsets="offsets").'
            )
        if not np.array_equal(arrays.setdefault(ROW_COUNTS, row_counts), row_counts):
            raise UserError(f"{record_type.__name__}.{name} must have as many rows as the record's other fields.")
        arrays[name] = np.concatenate(parts)
    return arrays
