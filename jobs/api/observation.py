"""Loading the lazy fields of an `Observation`: tokens and objects from the shards, and the description."""

import uuid
from collections.abc import Sequence
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from gsvln.navigator.data.shards import has_text_encoder, list_foreign_fields
from gsvln.navigator.environment.observation import Observation
from gsvln.navigator.environment.tasks import Task
from gsvln.preprocess.objects import locate_objects
from gsvln.preprocess.query.description import (
    VisibleObject,
    describe_surroundings,
    list_visible_instances,
    list_visible_objects,
)
from gsvln.preprocess.query.text_scorer import TextScorer
from gsvln.shared.boxes import BoxAnnotations
from gsvln.shared.data import DataDirectory
from gsvln.shared.errors import UserError
from gsvln.shared.graphs import Graph
from gsvln.shared.object_coverage import validate_object_features
from gsvln.shared.records import Objects, Record, Tokens
from gsvln.shared.store.directory import open_shard, open_shards

CACHED_VIEWPOINTS = 1024  # about 0.5 GB of tokens
CACHED_LOADERS = 2  # of unpickled observations: a training and a validation environment


class ObservationLoader:
    """A `ViewpointReader` that reads one viewpoint at a time. Its pickle holds only these arguments.

    Args:
        maps: The directory of shards, if there is one.
        box_directory: The directory of REVERIE's bounding boxes, or None for another task.
        encoder_scan: The scan whose shard identifies the text encoder.
        clip: The location of that encoder, if it has moved.
        cache_id: A unique id. Observations that are unpickled with the same id share a loader and its caches.
    """

    def __init__(
        self, maps: Path | None, box_directory: Path | None, encoder_scan: str, clip: str | None, cache_id: str
    ) -> None:
        self._arguments = (maps, box_directory, encoder_scan, clip, cache_id)
        self._maps = maps
        self._boxes = BoxAnnotations(DataDirectory(annotations_dir=box_directory)) if box_directory else None
        self._encoder_scan = encoder_scan
        self._clip = clip
        self._get_record = lru_cache(CACHED_VIEWPOINTS)(self._read_record)
        self._get_visible_objects = cache(self._list_visible_objects)
        self._get_foreign_fields = cache(list_foreign_fields)

    @staticmethod
    def from_graphs(
        data: DataDirectory, graphs: Sequence[Graph], maps: Path | None, task: Task, clip: str | None
    ) -> "ObservationLoader":
        """Create a loader, after validating that the shards in `maps` and the boxes in `data` cover `graphs`."""
        scans = [graph.scan for graph in graphs]
        if maps:
            tiers = [Tokens.tier, Objects.tier] if task.has_objects else [Tokens.tier]
            for shard, graph in zip(open_shards(maps, scans, tiers), graphs, strict=True):
                shard.validate_graph(graph)
            if task.has_objects:
                validate_object_features(maps, data, scans)
        elif task.has_objects:
            BoxAnnotations(data).validate_present()
        box_directory = data.annotations("REVERIE") if task.has_objects else None
        return ObservationLoader(maps, box_directory, scans[0], clip, uuid.uuid4().hex)

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore_loader, self._arguments

    def read_tokens(self, scan: str, viewpoint: str) -> Tokens:
        """Read the tokens of `viewpoint` in `scan`, as read-only arrays."""
        return self._get_record(Tokens, scan, viewpoint)

    def read_objects(self, scan: str, viewpoint: str) -> Objects | None:
        """Read REVERIE's objects at `viewpoint` in `scan`. Without maps, their features have zero width."""
        if not self._boxes:
            return None
        if self._maps:
            return self._get_record(Objects, scan, viewpoint)
        ids, directions, sizes = locate_objects(self._boxes.read_boxes(scan, viewpoint))
        return Objects(ids, np.zeros((len(ids), 0), np.float32), directions, sizes)

    def describe_observation(self, observation: Observation) -> str:
        """Describe the visible objects and the candidates of `observation` in English."""
        visible_objects = self._get_visible_objects(observation.scan, observation.viewpoint)
        moves = [(candidate.offset_m, candidate.visited) for candidate in observation.candidates]
        return describe_surroundings(visible_objects, moves, observation.heading)

    def _list_visible_objects(self, scan: str, viewpoint: str) -> list[VisibleObject]:
        visible_objects = []
        if self._text_scorer:
            visible_objects += list_visible_instances(self.read_tokens(scan, viewpoint), self._text_scorer)
        if objects := self.read_objects(scan, viewpoint):
            can_classify = self._maps and "features" not in self._get_foreign_fields(self._maps, scan)
            visible_objects += list_visible_objects(objects, self._text_scorer if can_classify else None)
        return visible_objects

    def _read_record(self, record_type: type[Record], scan: str, viewpoint: str) -> Any:
        if not self._maps:
            raise UserError("this environment has no maps. Give their directory, as in Environment(data, maps).")
        with open_shard(self._maps, scan) as shard:
            record = shard.read_record(record_type, viewpoint)
        for array in vars(record).values():
            if array is not None:  # Older shards lack optional fields.
                array.flags.writeable = False  # The next visit gets the same arrays.
        return record

    @cached_property
    def _text_scorer(self) -> TextScorer | None:
        if not (self._maps and has_text_encoder(self._maps, self._encoder_scan)):
            return None
        with open_shard(self._maps, self._encoder_scan) as shard:
            return TextScorer.from_shard(shard, self._clip)


@lru_cache(CACHED_LOADERS)
def _restore_loader(*arguments: Any) -> ObservationLoader:
    """Return a shared loader, so that a stream of unpickled observations loads the text encoder only once."""
    return ObservationLoader(*arguments)
