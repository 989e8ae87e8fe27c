"""Draws an episode: its trajectory and ground-truth path as arrows, their endpoints, and REVERIE's objects."""

import html
from typing import Literal

import numpy as np
import viser

from gsvln.jobs.viewer.data import DisplayedTrajectory, Points, ScanLayout, Vector, ViewerData
from gsvln.navigator.data.episodes import NO_OBJECT
from gsvln.navigator.evaluation.metrics import NOT_SCORED
from gsvln.shared.geometry import normalize_vectors

Colour = tuple[int, int, int]
GREY = (130, 140, 155)
GREEN = (0, 161, 82)
ORANGE = (255, 109, 0)
BLUE = (21, 101, 192)
BLACK = (29, 36, 48)
LEGEND = {"● start": BLACK, "→ ground-truth path ● goal": GREEN, "→ trajectory ● stop": ORANGE, "● agent": BLUE}
# The anchors differ, so that the labels at one node do not overlap.
LABEL_ANCHORS: dict[Colour, Literal["bottom-left", "bottom-right", "top-center"]] = {
    ORANGE: "bottom-left",
    GREEN: "bottom-right",
    BLACK: "top-center",
}

EPISODE_NODE = "/episode"  # the parent in viser's scene tree of all that is drawn for an episode
LATERAL_OFFSET_M = 0.3  # to the right of an edge, so that a move hides neither the ground truth nor a backtrack
GRAPH_OFFSET_M = np.array([0, 0, -0.6])  # below the camera, so that the paths are visible from inside


def draw_trajectory(
    scene: viser.SceneApi, viewer_data: ViewerData, layout: ScanLayout, displayed: DisplayedTrajectory
) -> None:
    """Add an episode to a scene, under `EPISODE_NODE`.

    Args:
        scene: The scene of one client.
        viewer_data: The maps, in which REVERIE's objects are located.
        layout: The layout of the episode's scan.
        displayed: The trajectory to draw.
    """
    trajectory = displayed.trajectory
    episode = trajectory.episode
    trajectory_m = layout.positions_m[list(trajectory.path)] + GRAPH_OFFSET_M
    ground_truth_m = layout.positions_m[list(episode.path)] + GRAPH_OFFSET_M
    _draw_arrows(scene, "ground_truth", ground_truth_m, GREEN, 0)
    _draw_arrows(scene, "trajectory", trajectory_m, ORANGE, LATERAL_OFFSET_M)

    marker_offset_m = np.array([LATERAL_OFFSET_M, 0, 0])
    _draw_marker(scene, "start", trajectory_m[0], BLACK)
    _draw_marker(scene, "stop", trajectory_m[-1] + marker_offset_m, ORANGE)
    if displayed.outcome != NOT_SCORED:
        _draw_marker(scene, "goal", ground_truth_m[-1] - marker_offset_m, GREEN)

    # The predicted object's marker is raised, so that it does not hide the target's when they are the same object.
    for name, object_id, path, colour, height_m in (
        ("target", episode.target, episode.path, GREEN, 0.0),
        ("predicted", trajectory.object_id, trajectory.path, ORANGE, 0.25),
    ):
        if object_id is None or object_id == NO_OBJECT:
            continue
        position_m = viewer_data.locate_object(layout, object_id, path)
        if position_m is not None:
            _draw_marker(scene, f"{name} {object_id}", position_m + np.array([0, 0, height_m]), colour)


def format_caption(displayed: DisplayedTrajectory) -> str:
    """Return the outcome, instruction and objects of `displayed`, and the legend, as HTML."""
    trajectory = displayed.trajectory
    lines = [f"<b>{displayed.outcome}</b>", html.escape(displayed.instruction)]
    if trajectory.episode.target is not None:
        predicted_object = "none" if trajectory.object_id == NO_OBJECT else trajectory.object_id
        lines.append(f"Target {trajectory.episode.target}. Predicted {predicted_object}.")
    entries = [f'<b style="color: rgb{colour}; white-space: nowrap">{text}</b>' for text, colour in LEGEND.items()]
    lines.append(" ".join(entries))
    return "".join(map(format_paragraph, lines))


def format_paragraph(markup: str) -> str:
    """Wrap `markup`, which must already be escaped, in a paragraph of the control panel."""
    return f'<p style="margin: .4em .8em; font-size: .85em; overflow-wrap: anywhere">{markup}</p>'


def _draw_marker(scene: viser.SceneApi, label: str, position_m: Vector, colour: Colour) -> None:
    name = f"{EPISODE_NODE}/{label}"
    scene.add_point_cloud(name, np.zeros((1, 3)), colour, point_size=0.22, point_shape="circle", position=position_m)
    scene.add_label(f"{name}/label", label, anchor=LABEL_ANCHORS[colour])


def _draw_arrows(scene: viser.SceneApi, name: str, points_m: Points, colour: Colour, lateral_offset_m: float) -> None:
    """Draw an arrow between consecutive `points_m`, as line segments, whose colour does not depend on lighting."""
    forward = normalize_vectors(np.diff(points_m, axis=0))  # (edge, 3)
    right = normalize_vectors(np.cross(forward, [0, 0, 1]))
    starts_m = points_m[:-1] + lateral_offset_m * right
    ends_m = points_m[1:] + lateral_offset_m * right
    tips_m = starts_m + 0.6 * (ends_m - starts_m)
    shafts_m = np.stack([starts_m, ends_m], 1)  # (edge, 2, 3)
    heads_m = [np.stack([tips_m, tips_m - 0.3 * forward + side_m * right], 1) for side_m in (-0.15, 0.15)]
    scene.add_line_segments(f"{EPISODE_NODE}/{name}", np.concatenate([shafts_m, *heads_m]), colour, thickness=0.09)
