"""`gsvln import`: validates a feature file against the graphs, then writes a token-only shard per scan."""

import logging
import shlex
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tqdm import tqdm

from gsvln.preprocess.config import ClipConfig
from gsvln.preprocess.feature_io.graph_copy import copy_custom_graph
from gsvln.preprocess.feature_io.readers import MAX_OBJECTS, MAX_WIDTH, FeatureFile, Hdf5File, TsvFile, open_features
from gsvln.preprocess.feature_io.shards import (
    has_same_graph,
    has_same_map,
    join_tokens,
    read_imported_objects,
    read_objects,
)
from gsvln.preprocess.models import PretrainedModel
from gsvln.preprocess.semantics.encoders.clip_config import read_clip_config
from gsvln.preprocess.stages import nest_settings
from gsvln.shared.boxes import BoxAnnotations
from gsvln.shared.errors import UserError, format_truncated_list
from gsvln.shared.files import diff_settings, hash_file, lock_directory
from gsvln.shared.geometry import VIEW_COUNT
from gsvln.shared.graphs import Graph
from gsvln.shared.object_coverage import check_object_ids, format_mismatches
from gsvln.shared.records import Objects, Tokens
from gsvln.shared.store import IMPORTED, TierData, write_shard
from gsvln.shared.store.directory import get_shard_path, list_scans, open_shard, open_shards

log = logging.getLogger(__name__)

IMAGENET_CLASS_COUNT = 1000  # DUET's files append this many ImageNet logits to the features, for pretraining.
FEATURE_DIM_MULTIPLE = 128  # Feature dimensions are multiples of this. With the logits appended, they are not.


@dataclass(frozen=True)
class ImportJob:
    """Imports one feature file for the scans of `graphs`."""

    graphs: Sequence[Graph]
    boxes: BoxAnnotations
    """REVERIE's boxes, against which object ids are validated."""
    output_directory: Path
    width: int | None = None
    """The number of leading columns to import. By default, all but any class logits."""
    clip: str | None = None
    """Name or path of the encoder that computed the features."""
    with_maps: Path | None = None
    """Directory of shards whose map levels are joined with the imported views."""
    overwrite: bool = False
    dtype: str | None = None
    """The type of a TSV's values. By default it is inferred."""

    def import_file(self, path: Path) -> None:
        """Write the views or the objects of the file at `path` to every shard that is missing or out of date."""
        with open_features(path, self.dtype) as file:
            if isinstance(file, Hdf5File) and file.has_objects:
                self._validate_object_ids(file)
                self._add_objects(file, self._build_settings(file))
            else:
                self._validate_viewpoints(file)
                self._write_views(file, self._build_settings(file))

    def _build_settings(self, file: FeatureFile) -> dict[str, Any]:
        width = self._resolve_width(file)
        origin = {"sha256": hash_file(file.path), "width": width, "clip": self._resolve_encoder_settings(file, width)}
        if isinstance(file, TsvFile) and file.dtype.name != "float32":  # A shard without this key was read as float32.
            log.info("Reading the values of %s as %s.", file.path, file.dtype.name)
            origin["dtype"] = file.dtype.name
        return {IMPORTED: origin} | ({"clip": origin["clip"]} if origin["clip"] else {})

    def _write_views(self, file: FeatureFile, settings: dict[str, Any]) -> None:
        if self.with_maps:
            scans = [graph.scan for graph in self.graphs]
            for shard, graph in zip(open_shards(self.with_maps, scans, [Tokens.tier]), self.graphs, strict=True):
                shard.validate_graph(graph)
                shard.validate_fields(Tokens)
                settings = shard.read_settings(Tokens.tier) | {IMPORTED: settings[IMPORTED]}
        with lock_directory(self.output_directory):
            imported_scans = self._find_imported_scans(Tokens.tier, settings)
            for graph in tqdm(self.graphs, "views", unit="scan"):
                if graph.scan not in imported_scans:
                    self._write_shard(file, graph, settings)
                elif not self._is_up_to_date(graph):
                    log.info("The graph or the map of %s has changed, so it is imported again.", graph.scan)
                    self._write_shard(file, graph, settings)
                if self.with_maps:
                    copy_custom_graph(self.with_maps, self.output_directory, graph.scan)

    def _write_shard(self, file: FeatureFile, graph: Graph, settings: dict[str, Any]) -> None:
        path = get_shard_path(self.output_directory, graph.scan)
        width = settings[IMPORTED]["width"]
        viewpoints = list(graph.viewpoints)
        views = {viewpoint: file.read_features(key, width) for viewpoint, key in _build_keys(graph).items()}
        if self.with_maps:
            with open_shard(self.with_maps, graph.scan) as map_shard:
                tokens = join_tokens(map_shard, views, settings)
                objects = read_imported_objects(path, viewpoints) or read_objects(map_shard, viewpoints)
                model_names = map_shard.as_given
        else:
            tokens = TierData(settings, map(Tokens.from_view_features, views.values()))
            objects = read_imported_objects(path, viewpoints)
            model_names = {"clip.model": self.clip}
        write_shard(path, graph.scan, viewpoints, graph.positions_m, tokens, *objects, as_given=model_names)

    def _is_up_to_date(self, graph: Graph) -> bool:
        """Return whether the imported shard of `graph` matches the inputs that its settings do not cover."""
        with open_shard(self.output_directory, graph.scan) as shard:
            if not self.with_maps:
                return has_same_graph(shard, graph)
            with open_shard(self.with_maps, graph.scan) as map_shard:
                return has_same_graph(shard, graph) and has_same_map(shard, map_shard)

    def _add_objects(self, file: Hdf5File, settings: dict[str, Any]) -> None:
        scans = [graph.scan for graph in self.graphs]
        missing_scans = [scan for scan in scans if not get_shard_path(self.output_directory, scan).exists()]
        if missing_scans:
            raise UserError(
                f"{file.path} has REVERIE's objects, and {self.output_directory} has no shard of "
                f"{format_truncated_list(missing_scans)} for them. Import the views into that directory first."
            )
        width = settings[IMPORTED]["width"]
        with lock_directory(self.output_directory):
            imported_scans = self._find_imported_scans(Objects.tier, settings)
            for graph in tqdm(self.graphs, "objects", unit="scan"):
                with open_shard(self.output_directory, graph.scan) as shard:
                    if set(shard.viewpoints) != set(graph.viewpoints):
                        raise UserError(
                            f"the viewpoints of {shard.path} differ from those of its graph. Import the views again "
                            "with this graph, then the objects."
                        )
                    if graph.scan not in imported_scans:
                        keys = _build_keys(graph)
                        objects = [file.read_objects(keys[viewpoint], width) for viewpoint in shard.viewpoints]
                        shard.copy_tiers([Tokens.tier], shard.path, TierData(settings, objects))

    def _find_imported_scans(self, tier: str, settings: dict[str, Any]) -> set[str]:
        """Return the scans whose `tier` has these `settings`. Raise if the import would replace other data unasked."""
        imported_scans = set()
        overwritten_scans = {graph.scan for graph in self.graphs if self.overwrite}
        has_shards = any(self.output_directory.glob("[!.]*.h5"))
        for scan in list_scans(self.output_directory) if has_shards else ():
            with open_shard(self.output_directory, scan) as shard:
                if IMPORTED not in shard.read_settings(Tokens.tier):
                    raise UserError(
                        f"{shard.path} was not imported, so it is never replaced. Choose another --out. To join "
                        "features with those maps, name them with --with-maps."
                    )
                if tier in shard.tiers and scan not in overwritten_scans:
                    if changes := diff_settings(shard.read_settings(tier), settings):
                        raise UserError(
                            f"{shard.path} has {tier} from a different import ({format_truncated_list(changes)}). "
                            "Choose another --out, or add --overwrite."
                        )
                    imported_scans.add(scan)
        return imported_scans

    def _validate_object_ids(self, file: Hdf5File) -> None:
        ids_by_scan = {
            graph.scan: {viewpoint: file.read_object_ids(key) for viewpoint, key in _build_keys(graph).items()}
            for graph in self.graphs
        }
        if mismatches := check_object_ids(file.path, ids_by_scan, self.boxes):
            raise UserError(
                f"{format_mismatches(file.path, mismatches)} Get the object features of the boxes in "
                f"{self.boxes.directory}{self._format_scans_hint(mismatches)}."
            )

    def _validate_viewpoints(self, file: FeatureFile) -> None:
        missing_keys = {
            key: graph.scan for graph in self.graphs for key in _build_keys(graph).values() if key not in file.keys
        }
        if missing_keys:
            raise UserError(
                f"{file.path} lacks {len(missing_keys):,} viewpoint(s): {format_truncated_list(list(missing_keys))}. "
                f"Get it again{self._format_scans_hint(set(missing_keys.values()))}."
            )

    def _format_scans_hint(self, invalid_scans: Collection[str]) -> str:
        scans = ",".join(graph.scan for graph in self.graphs if graph.scan not in invalid_scans)
        return f", or import only the other scans: --scans {shlex.quote(scans)}" if scans else ""

    def _resolve_width(self, file: FeatureFile) -> int:
        """Return the number of leading columns of `file` that are features."""
        column_count = self._count_columns(file)
        if self.width and self.width > column_count:
            raise UserError(f"--width must be <= {column_count}, the columns of {file.path}, got {self.width}.")
        if self.width:
            return self.width
        feature_dim = column_count - IMAGENET_CLASS_COUNT
        if feature_dim <= 0 or feature_dim % FEATURE_DIM_MULTIPLE:
            return column_count
        log.info("Dropping the last %d of %d columns as class logits. See --width.", IMAGENET_CLASS_COUNT, column_count)
        return feature_dim

    def _count_columns(self, file: FeatureFile) -> int:
        """Return the most common column count in `file`, and raise if any viewpoint's shape is inconsistent with it."""
        keys = [key for graph in self.graphs for key in _build_keys(graph).values()]
        shapes = {key: file.get_shape(key) for key in keys if key in file.keys}
        if file.has_objects:
            shapes = {key: shape for key, shape in shapes.items() if shape[:1] != (0,)}
        if not shapes:
            raise UserError(f"{file.path} has no viewpoint of these graphs, under <scan>_<viewpoint>. Check --data.")
        [(column_count, _)] = Counter(shape[-1] if shape else 0 for shape in shapes.values()).most_common(1)
        row_counts = range(MAX_OBJECTS + 1) if file.has_objects else [VIEW_COUNT]
        for key, shape in shapes.items():
            is_consistent = len(shape) == 2 and shape[0] in row_counts and shape[1] == column_count
            if not is_consistent or not 0 < column_count <= MAX_WIDTH:
                raise UserError(
                    f"{file.path}: {key} has shape {shape}. Expected "
                    f"{'a row per object' if file.has_objects else f'{VIEW_COUNT} rows'}, and the same number of "
                    f"columns at every viewpoint, from 1 to {MAX_WIDTH:,}. Get the file again."
                )
        return column_count

    def _resolve_encoder_settings(self, file: FeatureFile, width: int) -> dict[str, Any] | None:
        """Return the identity of the encoder that computed the features, or None if it is unknown."""
        if not self.clip:
            return None if self.width else file.encoder_settings
        model = PretrainedModel(ClipConfig(self.clip))
        encoder_dim = read_clip_config(model.weights)["model_cfg"]["embed_dim"]
        if encoder_dim != width:
            raise UserError(
                f"{file.path} has {width} feature columns, and {self.clip} has {encoder_dim}. Check --clip."
            )
        return nest_settings(model.identity)["clip"]


def _build_keys(graph: Graph) -> dict[str, str]:
    """Return the key of every viewpoint in a feature file."""
    return {viewpoint: f"{graph.scan}_{viewpoint}" for viewpoint in graph.viewpoints}
