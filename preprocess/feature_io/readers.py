"""Readers for DUET's and HAMT's HDF5 feature files and MatterSim's TSV, keyed by `<scan>_<viewpoint>`."""

import base64
import codecs
import json
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, Self

import h5py
import numpy as np
from jaxtyping import Float, Int

from gsvln.preprocess.feature_io.dtypes import infer_dtype
from gsvln.shared import geometry
from gsvln.shared.boxes import IMAGE_PX, Box, select_largest_boxes
from gsvln.shared.errors import UserError
from gsvln.shared.hdf5 import open_hdf5
from gsvln.shared.records import Objects

ENCODER_ATTRIBUTE = "gsvln_clip"  # Written by `gsvln export`.
MAX_WIDTH = 16_384
MAX_OBJECTS = 4096  # Per viewpoint.
MAX_LINE_BYTES = 12 * geometry.VIEW_COUNT * MAX_WIDTH  # A float64 takes under 11 characters of base64.
DTYPE_SAMPLE_LINES = 64
OBJECT_SAMPLE_KEYS = 100
BOX_TOLERANCE_PX = 2
DUET_ATTRIBUTES = ("obj_ids", "directions", "sizes")
HAMT_ATTRIBUTES = ("obj_ids", "bboxes", "viewindexs")
TSV_COLUMNS = ("scanId", "viewpointId", "image_w", "image_h", "vfov", "features")


class FeatureFile(ABC):
    """A file with a (row, column) feature array per viewpoint. The rows are the 36 views, or REVERIE's objects."""

    path: Path
    keys: Collection[str]
    has_objects = False
    encoder_settings: dict[str, Any] | None = None  # In the form that shards record, if the file has them.

    @abstractmethod
    def get_shape(self, key: str) -> tuple[int, ...]:
        """Return the shape of the array under `key`, without reading its values."""

    @abstractmethod
    def _read_values(self, key: str, width: int) -> Float[np.ndarray, "row width"]: ...

    def read_features(self, key: str, width: int) -> Float[np.ndarray, "row width"]:
        """Read the first `width` columns under `key`, as float16."""
        with _wrap_errors(self.path, key), np.errstate(over="ignore"):
            values = self._read_values(key, width).astype(np.float16)
        if not np.isfinite(values).all():
            raise UserError(f"{self.path}: {key} has NaN or a value beyond float16's ±65,504. Recompute it.")
        return values


class Hdf5File(FeatureFile):
    """An HDF5 file with a dataset per viewpoint. For objects, the attributes hold their ids and locations."""

    def __init__(self, path: Path, file: h5py.File) -> None:
        self.path = path
        self._file = file

    @classmethod
    def from_file(cls, path: Path, file: h5py.File) -> Self:
        """Read the keys and metadata of `file`, which was opened from `path`."""
        reader = cls(path, file)
        with _wrap_errors(path, "its list of viewpoints"):
            reader.keys = dict.fromkeys(file)
            reader.has_objects = any("obj_ids" in file[key].attrs for key in islice(reader.keys, OBJECT_SAMPLE_KEYS))
            reader.encoder_settings = json.loads(file.attrs.get(ENCODER_ATTRIBUTE, "null"))
        return reader

    def get_shape(self, key: str) -> tuple[int, ...]:
        with _wrap_errors(self.path, key):
            return self._file[key].shape

    def read_object_ids(self, key: str) -> Int[np.ndarray, " object"]:
        """Return the id of every row under `key`. A viewpoint without objects may be omitted from the file."""
        if key not in self.keys or self.get_shape(key)[:1] == (0,):
            return np.zeros(0, int)
        with _wrap_errors(self.path, key):
            attributes = self._file[key].attrs
            if not any(all(name in attributes for name in names) for names in (DUET_ATTRIBUTES, HAMT_ATTRIBUTES)):
                raise UserError(
                    f"{self.path}: {key} has the attributes {sorted(attributes)}. Expected DUET's "
                    f"({', '.join(DUET_ATTRIBUTES)}) or HAMT's ({', '.join(HAMT_ATTRIBUTES)}). Write it in one layout."
                )
            ids = [int(object_id) for object_id in np.ravel(attributes["obj_ids"])]
            return np.array(ids, np.int32).reshape(len(self._file[key]))

    def read_objects(self, key: str, width: int) -> Objects[np.ndarray]:
        """Return the objects under `key`, in DUET's or HAMT's layout, with the first `width` feature columns."""
        ids = self.read_object_ids(key)
        if not len(ids):
            return Objects(ids, np.zeros((0, width)), np.zeros((0, 3)), np.zeros((0, 2)))
        features = self.read_features(key, width)
        with _wrap_errors(self.path, key):
            if not all(name in self._file[key].attrs for name in DUET_ATTRIBUTES):
                rows, directions, sizes = select_largest_boxes(self._read_boxes(key, ids))
                return Objects(ids[rows], features[rows], directions, sizes)
            headings, elevations = self._read_attribute(key, "directions", 2).T
            sizes_px = self._read_attribute(key, "sizes", 2)
        directions = geometry.compute_view_rotation(headings, elevations)[..., 2]
        return Objects(ids, features, directions, 2 * np.arctan(sizes_px / 2 / geometry.VIEW_FOCAL_PX))

    def _read_boxes(self, key: str, ids: Int[np.ndarray, " object"]) -> list[Box]:
        """Read HAMT's `bboxes`, every one in the view that `viewindexs` gives."""
        boxes_px = self._read_attribute(key, "bboxes", 4)
        is_outside = (boxes_px[:, :2] + boxes_px[:, 2:] > IMAGE_PX + BOX_TOLERANCE_PX).any(1)
        is_normalized = (boxes_px <= 1).all(1) & (boxes_px % 1 != 0).any(1)
        is_invalid = is_outside | is_normalized | (boxes_px[:, 2:] < 0).any(1)
        if is_invalid.any():
            raise UserError(
                f"{self.path}: {key} has {boxes_px[is_invalid][0].tolist()} in bboxes. Expected x, y, width and height "
                "in the pixels of a 640×480 view. Convert the boxes to that form."
            )
        views = self._read_attribute(key, "viewindexs", 1)[:, 0]
        return [Box(int(ids[row]), int(views[row]), *boxes_px[row]) for row in range(len(ids))]

    def _read_attribute(self, key: str, name: str, column_count: int) -> Float[np.ndarray, "object column"]:
        dataset = self._file[key]
        return np.asarray_chkfinite(dataset.attrs[name], float).reshape(len(dataset), column_count)

    def _read_values(self, key: str, width: int) -> Float[np.ndarray, "row width"]:
        return self._file[key][:, :width]


class TsvLine(NamedTuple):
    """The location of a viewpoint's features in a TSV."""

    file_offset: int
    decoded_byte_count: int


class TsvFile(FeatureFile):
    """A TSV with a line per viewpoint, whose last column is 36 rows of floats in base64."""

    def __init__(self, path: Path, lines: dict[str, TsvLine], dtype: str) -> None:
        self.path = path
        self.keys = lines.keys()
        self.dtype = np.dtype(dtype).newbyteorder("<")
        self._lines = lines

    @classmethod
    def from_path(cls, path: Path, dtype: str | None) -> Self:
        """Index the TSV at `path`. `dtype` is the type of its values, and is inferred if None."""
        lines = _index_tsv(path)
        return cls(path, lines, dtype or _infer_tsv_dtype(path, lines))

    def get_shape(self, key: str) -> tuple[int, ...]:
        width, remainder = divmod(self._lines[key].decoded_byte_count, self.dtype.itemsize * geometry.VIEW_COUNT)
        if remainder:
            raise UserError(
                f"{self.path}: {key} is truncated, or is not 36 rows of {self.dtype.name}. Download it again."
            )
        return geometry.VIEW_COUNT, width

    def _read_values(self, key: str, width: int) -> Float[np.ndarray, "row width"]:
        content = _decode_line(self.path, key, self._lines[key])
        return np.frombuffer(content, self.dtype).reshape(geometry.VIEW_COUNT, -1)[:, :width]


@contextmanager
def open_features(path: Path, dtype: str | None = None) -> Iterator[FeatureFile]:
    """Open the HDF5 or TSV file at `path`. `dtype` is the type of a TSV's values, and is inferred by default."""
    if not path.is_file():
        raise UserError(f"{path} is not a file. Name a .hdf5 or a .tsv of features.")
    if h5py.is_hdf5(path):
        if dtype:
            raise UserError(f"{path} is HDF5, which records its type. Use `gsvln import --dtype …` only for a TSV.")
        try:
            file = open_hdf5(path)
        except OSError as error:
            raise UserError(f"{path} is truncated or damaged ({error}). Download it again.") from error
        with file:
            yield Hdf5File.from_file(path, file)
    elif zipfile.is_zipfile(path):
        raise UserError(f"{path} is a zip. Unpack it, and name the .tsv or .hdf5 within.")
    else:
        yield TsvFile.from_path(path, dtype)


@contextmanager
def _wrap_errors(path: Path, key: str) -> Iterator[None]:
    """Convert any failure to parse `key` of the file at `path` into a `UserError`."""
    try:
        yield
    except (OSError, KeyError, TypeError, ValueError, RuntimeError, AttributeError, OverflowError) as error:
        raise UserError(f"{path}: {key} is truncated or malformed ({error}). Download it again.") from error


def _index_tsv(path: Path) -> dict[str, TsvLine]:
    """Return the location of every viewpoint's line by key, skipping blank lines and a header."""
    lines = {}
    with path.open("rb") as file:
        for line_number, line in enumerate(iter(lambda: file.readline(MAX_LINE_BYTES), b""), 1):
            columns = _split_columns(line)
            if not line.strip() or columns[0].decode(errors="replace") == TSV_COLUMNS[0]:
                continue
            if len(columns) != len(TSV_COLUMNS):
                raise UserError(
                    f"{path} is not HDF5, and as a TSV its line {line_number} lacks the columns "
                    f"{', '.join(TSV_COLUMNS)}. If it is truncated, download it again."
                )
            key = b"_".join(columns[:2]).decode(errors="replace")
            if key in lines:
                raise UserError(f"{path} has {key} twice, the second time on line {line_number}. Remove one.")
            character_count = len(_strip_bytes_literal(columns[-1]).rstrip(b"="))
            lines[key] = TsvLine(file.tell() - len(line), character_count * 3 // 4)
    return lines


def _decode_line(path: Path, key: str, line: TsvLine) -> bytes:
    with _wrap_errors(path, key), path.open("rb") as file:
        file.seek(line.file_offset)
        columns = _split_columns(file.readline())
        return base64.b64decode(_strip_bytes_literal(columns[-1]), validate=True)


def _infer_tsv_dtype(path: Path, lines: dict[str, TsvLine]) -> str:
    """Infer the type from lines spread over the file. Truncated lines are skipped, and `get_shape` reports them."""
    keys = [key for key, line in lines.items() if line.decoded_byte_count % (2 * geometry.VIEW_COUNT) == 0]
    sampled_keys = keys[:: len(keys) // DTYPE_SAMPLE_LINES + 1]
    dtype = infer_dtype(b"".join(_decode_line(path, key, lines[key]) for key in sampled_keys))
    if not dtype:
        raise UserError(
            f"{path} does not record whether its features are float16, float32 or float64, and their values "
            "do not show it. State the type, as in `gsvln import --dtype float32 …`."
        )
    return dtype


def _split_columns(line: bytes) -> list[bytes]:
    return [column.strip().strip(b'"') for column in line.removeprefix(codecs.BOM_UTF8).rstrip().split(b"\t")]


def _strip_bytes_literal(column: bytes) -> bytes:
    """Remove the `b'…'` that scripts written for Python 2 leave around `column` when run on Python 3."""
    return column.removeprefix(b"b'").removesuffix(b"'")
