"""Reads the real samples as panoramas, and measures text queries and rendering quality on them."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from gsvln.preprocess.builder import ViewpointMap
from gsvln.preprocess.cameras import project_to_cube
from gsvln.preprocess.gaussians.losses import compute_quality_metrics
from gsvln.preprocess.gaussians.render import render_splats
from gsvln.preprocess.gaussians.splats import Splats
from gsvln.preprocess.panorama import FACE_SIZE, Panorama
from gsvln.preprocess.sources.matterport_source import MatterportSource
from gsvln.shared.data import DataDirectory
from gsvln.shared.files import read_json
from gsvln.shared.geometry import compute_view_rotation
from gsvln.shared.graphs import Graph

Queries = dict[str, list[list[float]]]
"""The model-labelled ground-truth boxes of every query text: face, then left, top, right and bottom in [0, 1]."""

EVALUATION_FACE_SIZE = 224


def read_sample_graph(directory: Path) -> Graph:
    """Read the graph of the first scan in the data directory `directory`."""
    data = DataDirectory(directory)
    return data.graph(data.scan_ids[0])


def read_sample_panorama(directory: Path, node: int = 0) -> Panorama:
    """Read the panorama at `node` of the first scan in the data directory `directory`."""
    data = DataDirectory(directory)
    source = MatterportSource(data)
    viewpoint = source.load_scan(data.scan_ids[0]).get_viewpoint(node)
    return source.read_rgbd(viewpoint)[0]


def make_photo_panorama(photos: list[Image.Image]) -> Panorama:
    """Build a spherical room with one of four `photos` on every side face, and a grey ceiling and floor."""
    colour = torch.full((6, FACE_SIZE, FACE_SIZE, 3), 128, dtype=torch.uint8)
    colour[1:5] = torch.tensor(np.stack([photo.resize((FACE_SIZE, FACE_SIZE)) for photo in photos]))
    border = [0, 1, -2, -1]  # A black border stops instances from merging across faces.
    colour[:, border] = 0
    colour[:, :, border] = 0
    return Panorama(colour, torch.full(colour.shape[:3], 3.0), compute_view_rotation(0.0, 0.0))


def read_query_panoramas(samples_directory: Path) -> dict[str, tuple[Panorama, Queries]]:
    """Read the panoramas in `samples_directory` that have labelled queries, with those queries, by name."""
    queries = read_json(Path(__file__).with_name("queries.json"))
    living_room_queries = read_json(samples_directory / "living-room-queries.json")
    photos = [Image.open(path).convert("RGB") for path in sorted((samples_directory / "photos").glob("*.jpg"))]
    return {
        "living room": (read_sample_panorama(samples_directory / "living-room-raw"), living_room_queries),
        "bedroom": (read_sample_panorama(samples_directory / "bedroom", 1), queries["bedroom"]),
        "photos 1": (make_photo_panorama(photos[:4]), queries["photos-1"]),
        "photos 2": (make_photo_panorama(photos[4:]), queries["photos-2"]),
    }


def hits_any_box(panorama: Panorama, offset_m: np.ndarray, boxes: list[list[float]]) -> bool:
    """Return whether the point `offset_m` from the viewpoint projects into any of `boxes` on `panorama`."""
    point_m = torch.tensor(offset_m, dtype=torch.float32)
    face, coordinates = project_to_cube(point_m, panorama.get_cube_cameras(FACE_SIZE))
    x, y = ((coordinates + 1) / 2).tolist()
    return any(
        face == box_face and left <= x <= right and top <= y <= bottom for box_face, left, top, right, bottom in boxes
    )


def measure_novel_view(
    viewpoint_map: ViewpointMap, panorama: Panorama, position_m: tuple[float, ...] = (0, 0, 0)
) -> dict[str, Any]:
    """Render the quantized Gaussians of `viewpoint_map` from `position_m`, and compare them with `panorama`.

    The resolution is fixed, so that the metrics of different presets are comparable.
    """
    faces = panorama.resample_faces(EVALUATION_FACE_SIZE)
    splats = Splats.from_record(viewpoint_map.gaussians, torch.device("cpu"))
    rendering = render_splats(splats, replace(faces.cameras, position_m=position_m))
    return compute_quality_metrics(rendering, faces)
