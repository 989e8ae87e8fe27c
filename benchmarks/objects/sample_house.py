"""Reads the sample house, which has a ground-truth object id for every pixel."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from jaxtyping import Bool, Float, Int
from PIL import Image
from scipy.spatial import KDTree

from gsvln.preprocess.cameras import Cameras
from gsvln.preprocess.panorama import Panorama
from gsvln.preprocess.sources.captures import Captures
from gsvln.preprocess.sources.equirect import read_equirect
from gsvln.preprocess.sources.equirect_source import EquirectSource
from gsvln.shared.files import read_json
from gsvln.shared.geometry import normalize_vectors
from gsvln.shared.graphs import Graph
from gsvln.shared.records import Gaussians

SCAN = "house"
ANNOTATIONS_NAME = "house-objects.json"
MIN_VISIBLE_SR = 0.004  # An object counts as visible if it subtends at least this solid angle.


def compute_equirect_rays(height: int) -> Float[np.ndarray, "height width 3"]:
    """Return the unit ray of every pixel of an equirectangular image, with x right, y down and z forward."""
    axis_angles = [(np.arange(size) + (1 - size) / 2) * np.pi / height for size in (height, 2 * height)]
    pitch, yaw = np.meshgrid(*axis_angles, indexing="ij")  # positive downwards and rightwards
    return np.stack([np.sin(yaw) * np.cos(pitch), np.sin(pitch), np.cos(yaw) * np.cos(pitch)], -1)


@dataclass(frozen=True)
class GroundTruthObject:
    """An annotated object, with its axis-aligned box in world coordinates."""

    label: str
    category: str  # common to near-synonymous labels
    low_m: Float[np.ndarray, "3"]
    high_m: Float[np.ndarray, "3"]


@dataclass(frozen=True)
class GroundTruthPixels:
    """The annotated pixels of a viewpoint's equirectangular image."""

    object_ids: Int[np.ndarray, " pixel"]
    rays: Float[np.ndarray, "pixel 3"]  # world axes
    solid_angles: Float[np.ndarray, " pixel"]
    visible_ids: Int[np.ndarray, " object"]  # ascending, without structural surfaces

    def compute_overlaps(self, gaussians: Gaussians, instance_count: int) -> Float[np.ndarray, "object_id instance"]:
        """Compute the solid angle that every annotated id has in common with every instance of `gaussians`.

        A pixel belongs to the instance of the Gaussian nearest in direction.
        """
        _, nearest_indices = KDTree(normalize_vectors(gaussians.means_m)).query(self.rays, workers=-1)
        instance_ids = gaussians.instance_ids[nearest_indices]
        overlaps = np.zeros((self.object_ids.max() + 1, instance_count))
        np.add.at(overlaps, (self.object_ids, instance_ids), self.solid_angles)
        return overlaps

    def compute_ious(self, overlaps: Float[np.ndarray, "object_id instance"]) -> Float[np.ndarray, "object instance"]:
        """Compute the IoU of every visible object with every instance, from the output of `compute_overlaps`."""
        intersections = overlaps[self.visible_ids]
        unions = overlaps.sum(1)[self.visible_ids, None] + overlaps.sum(0) - intersections
        return intersections / unions


@dataclass(frozen=True)
class SampleHouse:
    """The panoramas and annotations of house/ and house-objects.json in `samples_directory`."""

    samples_directory: Path

    @cached_property
    def data(self) -> Captures:
        return Captures(self.samples_directory / SCAN).to_absolute()

    @property
    def graph(self) -> Graph:
        return self.data.graph(SCAN)

    @cached_property
    def objects(self) -> dict[int, GroundTruthObject]:
        """The annotated objects by id, without structural surfaces."""
        return {
            int(key): GroundTruthObject(entry["name"], entry["kind"], np.array(entry["low"]), np.array(entry["high"]))
            for key, entry in read_json(self.samples_directory / ANNOTATIONS_NAME).items()
            if not entry.get("stuff")
        }

    @cached_property
    def category_by_label(self) -> dict[str, str]:
        return {annotation.label: annotation.category for annotation in self.objects.values()}

    @cached_property
    def visible_ids(self) -> set[int]:
        """The objects that are visible from any viewpoint."""
        nodes = range(len(self.graph.viewpoints))
        return {object_id for node in nodes for object_id in self.read_ground_truth(node).visible_ids.tolist()}

    @cached_property
    def visible_labels(self) -> list[str]:
        return sorted({self.objects[object_id].label for object_id in self.visible_ids})

    def list_split_nodes(self, is_tuning: bool) -> list[int]:
        """List the tuning set, which is the even nodes, if `is_tuning`, and otherwise the held-out odd nodes."""
        return list(range(0 if is_tuning else 1, len(self.graph.viewpoints), 2))

    def read_panorama(self, node: int) -> Panorama:
        """Read the RGB-D panorama at `node`."""
        files = EquirectSource(self.data).list_files(SCAN)
        return read_equirect(files, self.graph.viewpoints[node], self.graph.world_from_camera[node])[0]

    def read_ground_truth(self, node: int) -> GroundTruthPixels:
        """Read the object id of every pixel at `node`."""
        image_path = self.samples_directory / SCAN / self.graph.viewpoints[node] / "instances.png"
        id_image = np.asarray(Image.open(image_path), int)
        height = len(id_image)
        camera_rays = compute_equirect_rays(height).reshape(-1, 3)
        rays = camera_rays @ self.graph.world_from_camera[node, :3, :3].T
        object_ids = id_image.ravel()
        solid_angles = np.hypot(camera_rays[:, 0], camera_rays[:, 2]) * (np.pi / height) ** 2
        large_ids = np.flatnonzero(np.bincount(object_ids, solid_angles) >= MIN_VISIBLE_SR)
        return GroundTruthPixels(object_ids, rays, solid_angles, large_ids[np.isin(large_ids, list(self.objects))])

    def sample_object_ids(self, node: int, cameras: Cameras) -> Int[np.ndarray, "6 size size"]:
        """Resample the object ids at `node` onto the cube faces of `cameras`, by nearest neighbour."""
        pixels = self.read_ground_truth(node)
        _, nearest_indices = KDTree(pixels.rays).query(normalize_vectors(cameras.compute_rays().numpy()), workers=-1)
        return pixels.object_ids[nearest_indices]

    def is_near_category(
        self, category: str, points_m: Float[np.ndarray, "point 3"], margin_m: float
    ) -> Bool[np.ndarray, " point"]:
        """Return which of `points_m` are within `margin_m` of the box of an object of `category`."""
        boxes = [annotation for annotation in self.objects.values() if annotation.category == category]
        distances_m = [np.linalg.norm(points_m - points_m.clip(box.low_m, box.high_m), axis=1) for box in boxes]
        return np.min(distances_m, axis=0) <= margin_m
