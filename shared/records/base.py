"""The base class of records: dataclasses of arrays whose fields declare how a shard stores them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, Self, TypeVar

import numpy as np

Array = TypeVar("Array")
"""`np.ndarray` when read from a shard. In the navigator it is a tensor, with a leading batch axis of steps."""

OFFSETS = "offsets"


@dataclass(frozen=True)
class StorageSpec:
    """The storage format of one field. `stored` describes the attributes."""

    dtype: np.dtype
    scale: int
    offsets: str | None
    embedding: bool
    compressed: bool
    optional: bool

    def encode(self, values: np.ndarray) -> np.ndarray:
        """Quantize `values` to the stored dtype. Scaled values saturate at its limits."""
        if self.scale != 1:
            limits = np.iinfo(self.dtype)
            values = np.rint(values * self.scale).clip(limits.min, limits.max)
        return values.astype(self.dtype)

    def decode(self, array: np.ndarray) -> np.ndarray:
        """Convert the stored `array` to int64 if it contains unscaled integers, and otherwise to float32."""
        if self.dtype.kind != "f" and self.scale == 1:
            return array.astype(np.int64)
        return array.astype(np.float32) / np.float32(self.scale)


def stored(
    dtype: str,
    *,
    scale: int = 1,
    offsets: str | None = None,
    embedding: bool = False,
    compressed: bool = False,
    optional: bool = False,
) -> Any:
    """Declare a record's field and its storage format, in the manner of `dataclasses.field`.

    Args:
        dtype: NumPy dtype in the shard, such as "f2".
        scale: Factor that is applied before rounding to an integer `dtype`.
        offsets: For a field whose length varies by viewpoint, the name of the dataset of row offsets.
        embedding: Whether the field contains encoder features, which the navigator reduces by PCA.
        compressed: Whether to compress the dataset with gzip.
        optional: Whether older shards may lack the field, which is then None. Every field that is added to a
            released tier must be optional.
    """
    metadata = {"storage": StorageSpec(np.dtype(dtype), scale, offsets, embedding, compressed, optional)}
    return field(default=None, kw_only=True, metadata=metadata) if optional else field(metadata=metadata)


@dataclass(frozen=True)
class Record:
    """One viewpoint's arrays in one tier of a shard, or in one level of the tokens tier."""

    tier: ClassVar[str]
    """Name of the HDF5 group that stores the record."""

    @classmethod
    def get_storage_specs(cls) -> dict[str, StorageSpec]:
        """Return the storage format of every field, by name."""
        return {record_field.name: record_field.metadata["storage"] for record_field in fields(cls)}

    @classmethod
    def get_offsets_name(cls) -> str | None:
        """Return the name of the offsets dataset, or None. All fields must agree on it, as those of a level do."""
        [offsets_name] = {spec.offsets for spec in cls.get_storage_specs().values()}
        return offsets_name

    def map_arrays(self, function: Callable[[Any], Any]) -> Self:
        """Return a copy of this record with `function` applied to every array."""
        return type(self)(**{name: function(array) for name, array in vars(self).items()})

    def encode(self) -> dict[str, np.ndarray]:
        """Return the fields that are not None in their stored format, by name."""
        specs = self.get_storage_specs()
        return {name: specs[name].encode(np.asarray(array)) for name, array in vars(self).items() if array is not None}

    @classmethod
    def decode(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        """Build a record from `arrays` in their stored format."""
        specs = cls.get_storage_specs()
        return cls(**{name: specs[name].decode(array) for name, array in arrays.items()})

    def round_to_storage(self) -> Self:
        """Return this record quantized, as if it were written to a shard and read back."""
        return self.decode(self.encode())
