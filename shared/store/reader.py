"""Reads records, arrays and metadata from one shard."""

import hashlib
import json
import shlex
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import h5py
import numpy as np
from jaxtyping import Float

from gsvln.shared.data import validate_known_id
from gsvln.shared.errors import UserError, format_truncated_list
from gsvln.shared.graphs import Graph
from gsvln.shared.hdf5 import decode_string, open_hdf5, write_hdf5
from gsvln.shared.records import TIERS, Gaussians, Objects, Record, Semantics, Tokens
from gsvln.shared.staleness import has_stale_notes
from gsvln.shared.store.writer import FORMAT_NAME, FORMAT_VERSION, TierData, write_tier

IMPORTED = "imported"
"""Key in the settings of a tier whose features were imported from a file."""


class CorruptShardError(UserError):
    """A shard fails a checksum, or lacks part of its structure."""


class Shard:
    """An open shard, which contains the maps of one scan. Open it in the process that reads it.

    Like `h5py.File`, it opens `path` on construction and is a context manager.

    Attributes:
        path: The shard's file.
        scan: Id of the scan.
        viewpoints: Ids of the viewpoints, in row order.
        positions_m: World positions of the viewpoints.
        as_given: The user's spelling of settings that the tiers record in another form, such as model names.
        tiers: Names of the tiers that the shard contains.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        with self._detect_corruption():
            self._file = open_hdf5(path)
            self._validate_format()
            self.scan = decode_string(self._file.attrs["scan"])
            self.viewpoints: list[str] = [name.decode() for name in self._file["viewpoints"][:]]
            self.positions_m: Float[np.ndarray, "viewpoint 3"] = self._file["positions_m"][:]
            self.as_given: dict[str, Any] = json.loads(self._file.attrs.get("as_given", "{}"))
            self.tiers = [name for name in TIERS if name in self._file]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    @property
    def has_map(self) -> bool:
        """Whether the tokens include the map levels. A shard of imported 2D view features has none."""
        return self.read_array(Tokens.tier, "view_features", 0).size > 0

    @property
    def is_stale(self) -> bool:
        """Whether any map was built from raw depth by an earlier, incorrect algorithm."""
        return Tokens.tier in self.tiers and has_stale_notes(self.read_array(Tokens.tier, "notes").tobytes())

    def gaussians(self, viewpoint: str) -> Gaussians:
        """Read the 3D Gaussians of `viewpoint`."""
        return self.read_record(Gaussians, viewpoint)

    def tokens(self, viewpoint: str) -> Tokens:
        """Read the tokens of every level of `viewpoint`."""
        return self.read_record(Tokens, viewpoint)

    def objects(self, viewpoint: str) -> Objects:
        """Read the REVERIE objects that are visible from `viewpoint`."""
        return self.read_record(Objects, viewpoint)

    def semantics(self, viewpoint: str) -> Semantics:
        """Read the view and instance embeddings of `viewpoint`, from its tokens if the shard lacks that tier."""
        if Semantics.tier in self.tiers:
            return self.read_record(Semantics, viewpoint)
        return Semantics.of(self.tokens(viewpoint))

    def read_record[R: Record](self, record_type: type[R], viewpoint: str) -> R:
        """Read and decode one viewpoint's record.

        Args:
            record_type: Record class of a tier or of one level.
            viewpoint: Id of the viewpoint.

        Returns:
            The record. An optional field that this shard lacks is None.
        """
        row = self.get_row_index(viewpoint)
        offsets_names = _get_offsets_names(record_type, self.list_missing_fields(record_type))
        row_slices = {
            offsets_name: slice(*self.read_array(record_type.tier, offsets_name, slice(row, row + 2)))
            for offsets_name in set(offsets_names.values())
            if offsets_name
        }
        arrays = {
            name: self.read_array(record_type.tier, name, row_slices[offsets_name] if offsets_name else row)
            for name, offsets_name in offsets_names.items()
        }
        return record_type.decode(arrays)

    def read_raw_record[R: Record](self, record_type: type[R], rows: slice = slice(None)) -> R:
        """Read `rows` of every field of `record_type` without decoding, by default for the entire scan."""
        self.validate_fields(record_type)
        field_names = record_type.get_storage_specs()
        return record_type(**{name: self.read_array(record_type.tier, name, rows) for name in field_names})

    def read_array(self, tier: str, name: str, rows: int | slice = slice(None)) -> np.ndarray:
        """Read `rows` of the dataset `name` in `tier` without decoding, by default for the entire scan."""
        with self._detect_corruption():
            return self._get_group(tier)[name][rows]

    def read_settings(self, tier: str) -> dict[str, Any]:
        """Read the settings that `tier` was built with."""
        return json.loads(self.read_attribute(tier, "settings"))

    def read_notes(self, tier: str) -> list[dict[str, Any]]:
        """Read the per-viewpoint metadata of `tier`: input hashes and measurements."""
        return json.loads(self.read_array(tier, "notes").tobytes())

    def read_attribute(self, tier: str, name: str) -> str:
        """Read the string attribute `name` of `tier`."""
        with self._detect_corruption():
            return decode_string(self._get_group(tier).attrs[name])

    def get_row_index(self, viewpoint: str) -> int:
        """Return the row of `viewpoint`, or raise `UserError` if the shard does not contain it."""
        validate_known_id("viewpoint", viewpoint, self._row_indices, self.path)
        return self._row_indices[viewpoint]

    def list_missing_fields(self, record_type: type[Record]) -> list[str]:
        """List the optional fields of `record_type` that were added after this shard was built."""
        optional_names = [name for name, spec in record_type.get_storage_specs().items() if spec.optional]
        with self._detect_corruption():
            return [name for name in optional_names if name not in self._get_group(record_type.tier)]

    def validate_fields(self, record_type: type[Record]) -> None:
        """Raise `UserError` if this shard lacks a field of `record_type`."""
        if missing_names := self.list_missing_fields(record_type):
            raise UserError(
                f"{self.path} was built before maps had {missing_names[0]}. Repeat the `make maps` command that "
                "built it to add that field."
            )

    def validate_graph(self, graph: Graph) -> None:
        """Raise `UserError` unless row `i` is node `i` of `graph`, as `row_order.align_graph` arranges."""
        if tuple(self.viewpoints) != graph.viewpoints:
            unmatched = sorted(set(self.viewpoints) ^ set(graph.viewpoints))
            difference = f"only one of them has {format_truncated_list(unmatched)}" if unmatched else "in their order"
            raise UserError(
                f"{self.path} was built from another graph: its viewpoints differ ({difference}). Use the data "
                f"that it was built from, or rebuild it with `gsvln maps --rebuild --scans {graph.scan} …`."
            )

    def verify_checksums(self, tiers: Sequence[str] | None = None) -> None:
        """Read every dataset of `tiers` (by default all), so that HDF5 verifies every checksum."""
        for tier in tiers or self.tiers:
            self.read_settings(tier)
            self.read_notes(tier)
            for name in _list_dataset_names(TIERS[tier], self.list_missing_fields(TIERS[tier])):
                self.read_array(tier, name)

    def hash_records(self, record_types: Sequence[type[Record]]) -> str:
        """Hash the stored values of the tiers that `record_types` belong to.

        An optional field is included only if one of `record_types` has it, so that adding a level to a shard does
        not change the hashes that existing runs have recorded.
        """
        for record_type in record_types:
            self.validate_fields(record_type)
        digest = hashlib.sha256()
        for tier in list_tiers(record_types):
            tier_types = [record_type for record_type in record_types if record_type.tier == tier]
            used_names = {name for record_type in tier_types for name in record_type.get_storage_specs()}
            optional_names = {name for name, spec in TIERS[tier].get_storage_specs().items() if spec.optional}
            for name in _list_dataset_names(TIERS[tier], optional_names - used_names):
                digest.update(self.read_array(tier, name).ravel().data)
        return digest.hexdigest()[:16]

    def copy_tiers(self, tiers: Sequence[str], path: Path, *new_tiers: TierData) -> None:
        """Write a shard at `path` with this shard's `tiers`, after verifying their checksums, and `new_tiers`."""
        self.verify_checksums(tiers)
        with write_hdf5(path) as file:
            file.attrs.update(self._file.attrs)
            for name in ("viewpoints", "positions_m", *tiers):
                self._file.copy(name, file)
            for tier in new_tiers:
                write_tier(file, tier, len(self.viewpoints))

    @cached_property
    def _row_indices(self) -> dict[str, int]:
        return {viewpoint: row for row, viewpoint in enumerate(self.viewpoints)}

    def _validate_format(self) -> None:
        attributes = self._file.attrs
        if "format" not in attributes or decode_string(attributes["format"]) != FORMAT_NAME:
            raise UserError(f"{self.path} is not a gsvln shard. Move it out of the maps directory.")
        version = attributes["version"]
        if version > FORMAT_VERSION:
            raise UserError(f"{self.path} has format {version}, and this gsvln reads {FORMAT_VERSION}. Upgrade gsvln.")

    def _get_group(self, tier: str) -> h5py.Group:
        if tier not in self.tiers:
            raise UserError(f"{self.path} contains no {tier}. {self._get_missing_tier_hint(tier)}")
        return self._file[tier]

    def _get_missing_tier_hint(self, tier: str) -> str:
        is_imported = Tokens.tier in self.tiers and IMPORTED in self.read_settings(Tokens.tier)
        if tier == Objects.tier and is_imported:
            return "Add DUET's file of REVERIE's object features to that directory with `gsvln import`."
        if tier == Objects.tier:
            return "Put REVERIE's boxes in the data directory, and repeat the `make maps` command that built it."
        if is_imported:
            return "It was imported. Use maps that `gsvln maps` built."
        return "Use the maps that it was exported from."

    @contextmanager
    def _detect_corruption(self) -> Iterator[None]:
        """Convert the exceptions that h5py raises for invalid content to `CorruptShardError`."""
        try:
            yield
        except (OSError, KeyError, RuntimeError) as error:
            if getattr(error, "errno", None):  # An operating system error does not imply invalid content.
                raise
            raise CorruptShardError(
                f"{self.path} is damaged ({error}). To repair it, repeat the command that built it "
                f"as `gsvln maps --rebuild --scans {shlex.quote(self.path.stem)} …`."
            ) from error


def list_tiers(record_types: Sequence[type[Record]]) -> list[str]:
    """List the names of the tiers that store `record_types`, in pipeline order."""
    return [tier for tier in TIERS if any(record_type.tier == tier for record_type in record_types)]


def _get_offsets_names(record_type: type[Record], excluded_names: Collection[str]) -> dict[str, str | None]:
    """Map every field that is not excluded to the name of its offsets dataset, or None if its shape is fixed."""
    return {name: spec.offsets for name, spec in record_type.get_storage_specs().items() if name not in excluded_names}


def _list_dataset_names(record_type: type[Record], excluded_names: Collection[str]) -> list[str]:
    """List the offsets datasets of `record_type`, then its fields. Recorded hashes depend on this order."""
    offsets_names = _get_offsets_names(record_type, excluded_names)
    unique_offsets_names = dict.fromkeys(filter(None, offsets_names.values()))
    return [*unique_offsets_names, *offsets_names]
