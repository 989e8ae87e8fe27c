"""`gsvln export`: writes maps as a .ply, as token-only shards, or as view features for DUET and HAMT."""

import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float, Int
from tqdm import tqdm

from gsvln.preprocess.feature_io.graph_copy import copy_custom_graph
from gsvln.preprocess.feature_io.ply import write_ply
from gsvln.preprocess.feature_io.readers import ENCODER_ATTRIBUTE
from gsvln.preprocess.visualization.scene import compute_origin_m, merge_viewpoints, read_world_gaussians
from gsvln.shared.errors import UserError
from gsvln.shared.files import validate_writable
from gsvln.shared.hdf5 import stream_hdf5
from gsvln.shared.records import Gaussians, Objects, Tokens
from gsvln.shared.store import IMPORTED, Shard
from gsvln.shared.store.directory import find_viewpoint_scan, get_shard_path, list_scans, open_shard, open_shards

log = logging.getLogger(__name__)

COLUMN_FIELDS = {"2d": "view_clip", "map": "view_features", "geometry": "view_geometry"}


@dataclass(frozen=True)
class Exporter:
    """Exports the shards of a directory. It never modifies them."""

    maps: Path
    scan: str | None
    """The scan to export, or None for all."""
    output_path: Path
    """A file, or a directory for `export_tokens`."""
    overwrite: bool

    def export_ply(self, viewpoint: str | None, with_objects: bool, clip: str | None) -> None:
        """Write the Gaussians of one scan as a .ply.

        Args:
            viewpoint: The viewpoint to export, or None for the merged scan.
            with_objects: Whether to add the property `object_id`, which needs the text encoder.
            clip: Name or path of that encoder, if it is not where the shard recorded it.
        """
        scans = [find_viewpoint_scan(self.maps, self._scans, viewpoint)] if viewpoint else self._scans
        if len(scans) > 1:
            raise UserError(f"{self.maps} has {len(scans)} scans, and a .ply contains one. Select it with --scan.")
        self._validate_destination(self.output_path)
        for shard in open_shards(self.maps, scans, [Gaussians.tier]):
            gaussians = read_world_gaussians(shard, viewpoint) if viewpoint else merge_viewpoints(shard)
            if not len(gaussians.means_m):
                location = f" at viewpoint {viewpoint}" if viewpoint else ""
                raise UserError(
                    f"{shard.path} has no Gaussians{location}, so the .ply would be empty. Gaussians need depth, and "
                    f"{_describe_missing_depth(shard.read_settings(Gaussians.tier))}."
                )
            origin_m = compute_origin_m(shard.positions_m)
            if origin_m.any():
                log.warning(
                    "%s is too far from the world origin for the float32 positions of a .ply. Add %s to them, as the "
                    "file's header records.",
                    shard.scan,
                    origin_m.tolist(),
                )
            int_properties = {"instance_id": gaussians.instance_ids}
            if with_objects:
                int_properties["object_id"] = _load_object_ids(shard, clip)[gaussians.instance_ids]
            write_ply(self.output_path, gaussians, origin_m, int_properties)

    def export_tokens(self) -> None:
        """Write a copy of every shard with only its tokens and objects, which suffice for training and evaluation."""
        for shard in open_shards(self.maps, self._scans, [Tokens.tier]):  # Validate all before writing any.
            self._validate_destination(get_shard_path(self.output_path, shard.scan))
        for shard in self._iterate_shards("tokens"):
            tiers = [tier for tier in shard.tiers if tier in (Tokens.tier, Objects.tier)]
            shard.copy_tiers(tiers, get_shard_path(self.output_path, shard.scan))
            copy_custom_graph(self.maps, self.output_path, shard.scan)

    def export_features(self, columns: Sequence[str]) -> int:
        """Write the concatenated `columns`, which are keys of `COLUMN_FIELDS`, and return the feature dimension."""
        first_scan = self._scans[0]
        self._validate_destination(self.output_path)
        with open_shard(self.maps, first_scan) as shard:
            settings = shard.read_settings(Tokens.tier)
            if not shard.has_map and set(columns) != {"2d"}:
                raise UserError(f"{shard.path} has imported view features and no map. Omit --columns.")
            feature_dim = sum(shard.read_array(Tokens.tier, COLUMN_FIELDS[name], 0).shape[-1] for name in columns)
        attributes = {}
        if list(columns) == ["2d"]:
            attributes[ENCODER_ATTRIBUTE] = json.dumps(settings.get(IMPORTED, settings).get("clip"))
        stream_hdf5(self.output_path, self._read_views(columns), attributes)
        return feature_dim

    @cached_property
    def _scans(self) -> list[str]:
        return list_scans(self.maps, self.scan or None)

    def _iterate_shards(self, progress_label: str) -> Iterator[Shard]:
        shards = open_shards(self.maps, self._scans, [Tokens.tier])
        yield from tqdm(shards, progress_label, len(self._scans), unit="scan")

    def _read_views(self, columns: Sequence[str]) -> Iterator[tuple[str, Float[np.ndarray, "36 feature_dim"]]]:
        """Yield the key and features of every viewpoint, then raise if a column of the map was zero in all of them."""
        zero_columns = set(columns) - {"2d"}
        for shard in self._iterate_shards("views"):
            settings = shard.read_settings(Tokens.tier)
            arrays = {
                name: np.nan_to_num(shard.read_array(Tokens.tier, COLUMN_FIELDS[name]), copy=False) for name in columns
            }
            zero_columns = {name for name in zero_columns if not arrays[name].any()}
            for row, viewpoint in enumerate(shard.viewpoints):
                yield f"{shard.scan}_{viewpoint}", np.hstack([arrays[name][row] for name in columns], dtype=np.float32)
        if zero_columns:
            raise UserError(
                f"--columns {' '.join(sorted(zero_columns))} would contain only zeros for {self.maps}. Those columns "
                f"need depth, and {_describe_missing_depth(settings)}."
            )

    def _validate_destination(self, path: Path) -> None:
        """Raise `UserError` unless `path` can be written without damaging the maps or replacing a file unasked."""
        if path.suffix == ".h5" and path.parent.resolve() == self.maps.resolve():
            raise UserError(f"{path} would be inside the maps directory. Choose another directory for --out.")
        if path.exists():
            for shard_path in self.maps.glob("*.h5"):
                if shard_path.exists() and path.samefile(shard_path):
                    raise UserError(f"{path} is the input {shard_path}, through a link. Choose another --out.")
        if path.is_dir():
            raise UserError(f"{path} is a directory. Name a file with --out.")
        if path.exists() and not self.overwrite:
            raise UserError(f"{path} exists. Choose another --out, or add --overwrite.")
        validate_writable(path.parent, "Choose another --out.")


def _load_object_ids(shard: Shard, clip: str | None) -> Int[np.ndarray, " instance"]:
    # Imported lazily, since no other export needs PyTorch.
    from gsvln.preprocess.query.object_merging import load_merged_objects
    from gsvln.preprocess.query.text_scorer import TextScorer

    return load_merged_objects(shard, TextScorer.from_shard(shard, clip)).object_ids


def _describe_missing_depth(settings: Mapping[str, Any]) -> str:
    """Return the cause and the fix for a tier with these `settings` that has no geometry."""
    if settings.get("no_depth"):
        return "these maps were built with `gsvln maps --no-depth`. Export maps that were built with depth"
    return "the depth images have no valid pixel. Repair them and run `gsvln maps --rebuild …`"
