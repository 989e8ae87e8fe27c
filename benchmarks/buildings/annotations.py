"""Reads Matterport3D's annotated boxes, and estimates which of them are visible from a viewpoint."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int

from benchmarks.captions.descriptions import normalize_label
from benchmarks.captions.shards import read_box_labels
from gsvln.shared.boxes import BoxAnnotations
from gsvln.shared.data import DataDirectory
from gsvln.shared.files import read_json
from gsvln.shared.geometry import normalize_vectors
from gsvln.shared.graphs import Graph

UNLABELLED_CATEGORIES = ("", "objects", "misc", "void")
STRUCTURAL_CATEGORIES = ("wall", "ceiling")  # Their boxes span entire rooms.
NO_REGION = -1
MAX_RANGE_M = 7.0
MAX_VISIBLE_COUNT = 40
# An object in a neighbour's region is visible if it is on the camera's storey, and either near or in that direction.
MAX_HEIGHT_OFFSET_M = 2.0
NEAR_RANGE_M = 1.5
MIN_DIRECTION_COSINE = np.cos(np.radians(40))


@dataclass(frozen=True)
class Building:
    """The labelled objects of one scan, with axis-aligned boxes in world coordinates."""

    graph: Graph
    object_ids: Int[np.ndarray, " object"]  # as in REVERIE
    labels: list[str]
    low_m: Float[np.ndarray, "object 3"]
    high_m: Float[np.ndarray, "object 3"]
    object_regions: Int[np.ndarray, " object"]
    node_regions: Int[np.ndarray, " node"]

    @property
    def centres_m(self) -> Float[np.ndarray, "object 3"]:
        return (self.low_m + self.high_m) / 2

    def find_visible_objects(self, node: int) -> Int[np.ndarray, " visible"]:
        """Return the indices of the objects visible from `node`, by descending angular size, ignoring occlusion."""
        positions_m = self.graph.positions_m
        camera_m = positions_m[node]
        nearest_offsets_m = camera_m.clip(self.low_m, self.high_m) - camera_m  # to the nearest point of every box
        ranges_m = np.linalg.norm(nearest_offsets_m, axis=1)
        object_directions = normalize_vectors((self.centres_m - camera_m)[:, :2])
        is_near = ranges_m < NEAR_RANGE_M
        is_on_storey = np.abs(nearest_offsets_m[:, 2]) < MAX_HEIGHT_OFFSET_M

        is_visible = self.object_regions == self.node_regions[node]
        for neighbour in np.flatnonzero(self.graph.adjacent[node]):
            neighbour_direction = normalize_vectors(positions_m[neighbour, :2] - camera_m[:2])
            is_aligned = object_directions @ neighbour_direction > MIN_DIRECTION_COSINE
            is_in_region = self.object_regions == self.node_regions[neighbour]
            is_visible |= is_in_region & is_on_storey & (is_aligned | is_near)
        indices = np.flatnonzero(is_visible & (ranges_m < MAX_RANGE_M))
        angular_sizes = np.linalg.norm(self.high_m - self.low_m, axis=1) / (1 + ranges_m)
        return indices[np.argsort(-angular_sizes[indices], kind="stable")[:MAX_VISIBLE_COUNT]]


def read_building(data: DataDirectory, scan: str) -> Building:
    """Read the objects of `scan` in `data` that have a label: REVERIE's fine-grained one, or else their category."""
    graph = data.graph(scan)
    boxes = BoxAnnotations(data)
    reverie_labels: dict[int, str] = {}
    for viewpoint in graph.viewpoints:
        reverie_labels |= read_box_labels(boxes, scan, viewpoint)
    annotations = read_json(data.data / "buildings" / f"{scan}.json")
    entries = [
        entry
        for entry in annotations["objects"]
        if entry["category"] not in STRUCTURAL_CATEGORIES
        and (entry["id"] in reverie_labels or entry["category"] not in UNLABELLED_CATEGORIES)
    ]
    centres_m = np.array([entry["centre"] for entry in entries])
    sizes_m = np.array([entry["size"] for entry in entries])
    return Building(
        graph=graph,
        object_ids=np.array([entry["id"] for entry in entries]),
        labels=[
            reverie_labels.get(entry["id"]) or normalize_label(entry["category"].replace("_", " ")) for entry in entries
        ],
        low_m=centres_m - sizes_m / 2,
        high_m=centres_m + sizes_m / 2,
        object_regions=_to_region_array([entry["region"] for entry in entries]),
        node_regions=_to_region_array(list(map(annotations["viewpoint_regions"].get, graph.viewpoints))),
    )


def _to_region_array(regions: list[int | None]) -> Int[np.ndarray, " region"]:
    return np.array([NO_REGION if region is None else region for region in regions])
