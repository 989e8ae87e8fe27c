"""Draws the README's figure from the sample house's maps: python -m benchmarks.picture MAPS docs/house.jpg"""

import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from benchmarks.objects.sample_house import SCAN
from gsvln import Maps
from gsvln.preprocess.query.object_merging import load_merged_objects
from gsvln.preprocess.visualization.rendering import (
    RenderedImage,
    colour_by_confidence,
    colour_by_object,
    read_antialiased_gaussians,
    render_top_down,
    render_view,
)
from gsvln.preprocess.visualization.scene import merge_viewpoints, select_gaussians
from gsvln.shared.records import Gaussians, Tokens

QUERY = "a dining chair"
VIEWPOINT = "v15"
HEADING = np.radians(-20)
ELEVATION = -0.2
TAN_HALF_HEIGHT = 0.55
CUTAWAY_HEIGHT_M = 1.9  # The top-down view omits the Gaussians above this height.
MARGIN_M = 0.3
PANEL_WIDTH = 800
PANEL_HEIGHT = 470


def render_panels(maps: Maps) -> dict[str, RenderedImage]:
    """Render the figure's four panels from the sample house's `maps`, by title."""
    with maps.shard(SCAN) as shard:
        house = merge_viewpoints(shard, read_antialiased_gaussians)
        room = read_antialiased_gaussians(shard, VIEWPOINT)
        first_instance = shard.read_array(Tokens.tier, "offsets", shard.get_row_index(VIEWPOINT))
        object_ids = load_merged_objects(shard, maps.get_text_scorer(SCAN)).object_ids[first_instance:]
    confidences = maps.confidences(QUERY, SCAN)[first_instance:]
    house = select_gaussians(house, house.means_m[:, 2] < CUTAWAY_HEIGHT_M)
    low_m, high_m = np.percentile(house.means_m[:, :2], [0.1, 99.9], axis=0)
    return {
        "From above": render_top_down(house, low_m - MARGIN_M, high_m + MARGIN_M, 0),
        "From inside": _render_interior(room),
        "By object": _render_interior(colour_by_object(room, object_ids)),
        f"Query: {QUERY}": _render_interior(colour_by_confidence(room, confidences)),
    }


def save_figure(panels: dict[str, RenderedImage], output_path: Path) -> None:
    """Arrange `panels` in a 2×2 grid with their titles, and save it to `output_path`."""
    figure = Image.new("RGB", (2 * PANEL_WIDTH, 2 * PANEL_HEIGHT))
    canvas = ImageDraw.Draw(figure)
    font = ImageFont.load_default(28)
    for index, (title, panel) in enumerate(panels.items()):
        left = index % 2 * PANEL_WIDTH
        top = index // 2 * PANEL_HEIGHT
        image = Image.fromarray(panel.colour).resize((PANEL_WIDTH, PANEL_HEIGHT), Image.Resampling.LANCZOS)
        figure.paste(image, (left, top))
        canvas.text((left + 14, top + 10), title, "black", font, stroke_width=3, stroke_fill="white")
    figure.save(output_path, quality=85)


def _render_interior(gaussians: Gaussians) -> RenderedImage:
    return render_view(gaussians, HEADING, ELEVATION, PANEL_WIDTH, PANEL_HEIGHT, TAN_HALF_HEIGHT)


if __name__ == "__main__":
    save_figure(render_panels(Maps(sys.argv[1])), Path(sys.argv[2]))
