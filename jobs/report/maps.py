"""The maps report: reconstruction quality by scan, and images of the worst viewpoints."""

import heapq
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps

from gsvln.jobs.report.page import RgbImage, encode_jpeg_url, write_page
from gsvln.preprocess.cache_plan.inputs import load_image_paths
from gsvln.preprocess.cameras import Cameras
from gsvln.preprocess.sources.stored import read_stored_panorama
from gsvln.preprocess.summary import summarize_maps
from gsvln.preprocess.visualization.rendering import (
    RenderedImage,
    colour_by_instance,
    read_antialiased_gaussians,
    render_view,
)
from gsvln.shared.data import DataDirectory, PathOverrides
from gsvln.shared.devices import CPU
from gsvln.shared.geometry import compute_view_rotation
from gsvln.shared.records import Gaussians, Tokens
from gsvln.shared.store import Shard
from gsvln.shared.store.directory import list_scans, open_shard, open_shards

QUALITY_METRICS = ("coverage", "psnr", "depth_error_m")
WORST_VIEWPOINT_COUNT = 5
FACE_HEADINGS = np.arange(4) * np.pi / 2  # An image is the four horizontal faces of a cube map, side by side.
FACE_TAN_HALF_FOV = 1.0
FACE_SIZE_PX = 224
MAX_DEPTH_M = 8.0
MAX_COLOUR_ERROR = 64  # the end of the colour map, of 255
MISSING_DEPTH_COLOUR = (200, 40, 40)


def write_maps_report(maps: Path, output_path: Path, overrides: PathOverrides) -> None:
    """Write the report of a directory of shards.

    Args:
        maps: Directory of the shards.
        output_path: The HTML file to write.
        overrides: The data directory of the photographs, if they are not where the maps were built from.
    """
    scans = list_scans(maps)
    data = load_image_paths(maps)
    if overrides.data or overrides.connectivity_dir or not (data and data.scans.is_dir()):
        data = DataDirectory(overrides.data or maps.absolute().parent / "data", overrides.connectivity_dir)
    rows: list[dict[str, Any]] = [
        {"scan": shard.scan, "viewpoint": viewpoint} | {name: note.get(name) for name in QUALITY_METRICS}
        for shard in open_shards(maps, scans, [Tokens.tier])
        if Gaussians.tier in shard.tiers and not shard.read_settings(Tokens.tier).get("no_depth")
        for viewpoint, note in zip(shard.viewpoints, shard.read_notes(Tokens.tier), strict=True)
    ]
    rows_with_coverage = [row for row in rows if row["coverage"] is not None]  # Shards of 0.4.0 do not record it.
    # A viewpoint without any depth has no PSNR, and ranks lowest.
    rankings = {
        "Lowest coverage": heapq.nsmallest(WORST_VIEWPOINT_COUNT, rows_with_coverage, lambda row: row["coverage"]),
        "Lowest PSNR": heapq.nsmallest(WORST_VIEWPOINT_COUNT, rows, lambda row: row["psnr"] or 0),
        "Largest depth error": heapq.nlargest(WORST_VIEWPOINT_COUNT, rows, lambda row: row["depth_error_m"] or 0),
    }
    write_page(
        output_path,
        "maps.html",
        title=f"Maps in {maps.resolve().name}",
        summaries={scan: summarize_maps(maps, [scan]) for scan in scans} | {"All": summarize_maps(maps, scans)},
        rankings={
            heading: [row | {"images": _render_images(maps, data, row)} for row in worst_rows]
            for heading, worst_rows in rankings.items()
            if worst_rows
        },
    )


def _render_images(maps: Path, data: DataDirectory, row: dict[str, Any]) -> dict[str, str]:
    """Return the data URLs of the images of the viewpoint of `row`, by caption."""
    with open_shard(maps, row["scan"]) as shard:
        gaussians = read_antialiased_gaussians(shard, row["viewpoint"])
        photograph = _read_photograph(shard, row["viewpoint"], data)
    faces = _render_faces(gaussians)
    rendering = np.hstack([face.colour for face in faces])
    images = {"Rendering": rendering}
    if photograph is not None:
        error = np.abs(rendering.astype(float) - photograph).mean(-1) / MAX_COLOUR_ERROR
        images["Photograph"] = photograph
        error_caption = f"Absolute colour error: black is 0, and yellow is {MAX_COLOUR_ERROR} of 255"
        images[error_caption] = colormaps["inferno"](error, bytes=True)[..., :3]

    depth_m = np.hstack([face.depth_m for face in faces])
    brightness = 1 - (depth_m / MAX_DEPTH_M).clip(0, 1)[..., None]
    depth_caption = f"Depth: white is 0 m, black is {MAX_DEPTH_M:.0f} m, and red is missing"
    images[depth_caption] = np.where(np.isnan(brightness), MISSING_DEPTH_COLOUR, 255 * brightness).astype(np.uint8)
    images["Instances"] = np.hstack([face.colour for face in _render_faces(colour_by_instance(gaussians))])
    return {caption: encode_jpeg_url(image) for caption, image in images.items()}


def _render_faces(gaussians: Gaussians) -> list[RenderedImage]:
    return [
        render_view(gaussians, heading, 0, FACE_SIZE_PX, FACE_SIZE_PX, FACE_TAN_HALF_FOV) for heading in FACE_HEADINGS
    ]


def _read_photograph(shard: Shard, viewpoint: str, data: DataDirectory) -> RgbImage | None:
    """Return the input image of `viewpoint`, or None unless `data` has the files that its map was built from."""
    panorama = read_stored_panorama(shard, viewpoint, data)
    if panorama is None:
        return None
    rotations = compute_view_rotation(FACE_HEADINGS, 0.0)
    cameras = Cameras.from_fov(rotations, FACE_TAN_HALF_FOV, FACE_SIZE_PX, FACE_SIZE_PX, CPU)
    faces = panorama.sample_colours(cameras)  # [face 3 height width], in [0, 1]
    return np.hstack(list((255 * faces).round().byte().permute(0, 2, 3, 1).numpy()))
