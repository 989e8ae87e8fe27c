"""Writes the records of a scan to a shard."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from jaxtyping import Float

from gsvln.shared.files import compute_fingerprint
from gsvln.shared.hdf5 import write_array, write_hdf5, write_string_attributes
from gsvln.shared.records import Record

FORMAT_NAME = "gsvln"
FORMAT_VERSION = 1

WrittenArray = tuple[np.ndarray, h5py.Dataset]
"""The encoded values of a field, and the dataset that stores them."""


@dataclass(frozen=True)
class TierData:
    """The content of one tier of a scan, to be passed to `write_shard`."""

    settings: Mapping[str, Any]
    """Every setting that determines the content, apart from the input files. Its hash is the tier's fingerprint."""
    records: Iterable[Record]
    """One record per viewpoint, all of the same class."""
    notes: Sequence[Mapping[str, Any]] | None = None
    """Metadata per viewpoint: the hashes of its input files, under "inputs", and any measurements."""


def write_shard(
    path: Path,
    scan: str,
    viewpoints: Sequence[str],
    positions_m: Float[np.ndarray, "viewpoint 3"],
    *tiers: TierData,
    as_given: Mapping[str, Any] | None = None,
) -> None:
    """Write a shard atomically.

    Args:
        path: File to create or replace.
        scan: Id of the scan.
        viewpoints: Ids of its viewpoints, in row order.
        positions_m: World positions of the viewpoints.
        tiers: Tiers to store, with one record per viewpoint.
        as_given: The user's spelling of settings that the tiers record in another form, such as model names.
    """
    with write_hdf5(path) as file:
        file.attrs["version"] = FORMAT_VERSION
        write_string_attributes(file, format=FORMAT_NAME, scan=scan, as_given=json.dumps(as_given or {}))
        write_array(file, "viewpoints", np.array([viewpoint.encode() for viewpoint in viewpoints]))
        write_array(file, "positions_m", np.asarray(positions_m, dtype=np.float64))
        written_arrays: list[WrittenArray] = []
        for tier in tiers:
            written_arrays += write_tier(file, tier, len(viewpoints), written_arrays)


def write_tier(
    file: h5py.File, tier: TierData, viewpoint_count: int, linkable_arrays: Sequence[WrittenArray] = ()
) -> list[WrittenArray]:
    """Write one tier as an HDF5 group.

    Args:
        file: Shard that is open for writing.
        tier: Content of the tier.
        viewpoint_count: Number of viewpoints in the shard.
        linkable_arrays: Arrays of other tiers. A field that equals one of them is stored as a hard link to it.

    Returns:
        The arrays that were written as new datasets.
    """
    notes = tier.notes or [{}] * viewpoint_count
    encoded_records = [(type(record), record.encode()) for record in tier.records]
    if not len(encoded_records) == len(notes) == viewpoint_count:
        raise ValueError(
            f"a tier needs one record and one note per viewpoint: expected {viewpoint_count}, "
            f"got {len(encoded_records)} records and {len(notes)} notes"
        )
    record_type, first_arrays = encoded_records[0]
    group = file.create_group(record_type.tier)
    write_string_attributes(
        group,
        settings=json.dumps(tier.settings, sort_keys=True),
        fingerprint=compute_fingerprint(tier.settings),
        inputs_fingerprint=compute_fingerprint([note.get("inputs") for note in notes]),
    )
    write_array(group, "notes", np.frombuffer(json.dumps(list(notes)).encode(), dtype=np.uint8))

    row_counts_by_offsets: dict[str, list[int]] = {}
    written_arrays = []
    for name in first_arrays:
        spec = record_type.get_storage_specs()[name]
        viewpoint_arrays = [arrays[name] for _, arrays in encoded_records]
        if spec.offsets:
            row_counts = [len(array) for array in viewpoint_arrays]
            if row_counts != row_counts_by_offsets.setdefault(spec.offsets, row_counts):
                raise ValueError(f"{name} differs in length from the other fields that {spec.offsets} indexes")
        values = np.concatenate(viewpoint_arrays) if spec.offsets else np.stack(viewpoint_arrays)
        dataset = _find_duplicate(values, spec.scale, linkable_arrays)
        if dataset is None:
            dataset = write_array(group, name, values, spec.compressed)
            dataset.attrs["scale"] = spec.scale
            written_arrays.append((values, dataset))
        else:
            group[name] = dataset
    for offsets_name, row_counts in row_counts_by_offsets.items():
        write_array(group, offsets_name, np.cumsum([0, *row_counts]))
    return written_arrays


def _find_duplicate(values: np.ndarray, scale: int, candidates: Sequence[WrittenArray]) -> h5py.Dataset | None:
    """Return the first dataset among `candidates` that has the same shape, dtype, bytes and `scale` as `values`."""
    for candidate, dataset in candidates:
        has_same_layout = candidate.shape == values.shape and candidate.dtype == values.dtype
        if has_same_layout and candidate.tobytes() == values.tobytes() and dataset.attrs["scale"] == scale:
            return dataset
    return None
