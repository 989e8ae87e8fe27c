"""The state of one browser tab, and the callbacks that update its controls, camera and scene."""

import html
import threading
from collections.abc import Callable
from functools import partial

import numpy as np
import viser

from gsvln.jobs.viewer.camera import look_along_direction, look_along_heading, look_from_above
from gsvln.jobs.viewer.controls import ALL_OUTCOMES, ANY_FAILURE, FROM_INSIDE, NO_EPISODE, WHOLE_SCAN, ControlPanel
from gsvln.jobs.viewer.data import DisplayedTrajectory, Points, QueryResult, ScanLayout, ViewerData
from gsvln.jobs.viewer.trajectories import (
    BLUE,
    EPISODE_NODE,
    GRAPH_OFFSET_M,
    GREY,
    draw_trajectory,
    format_caption,
    format_paragraph,
)
from gsvln.navigator.evaluation.metrics import NOT_SCORED, SUCCESS
from gsvln.preprocess.query.confidence import MIN_MATCH_CONFIDENCE
from gsvln.preprocess.query.search import Match
from gsvln.preprocess.visualization.rendering import colour_by_confidence, colour_by_instance, colour_by_object
from gsvln.preprocess.visualization.scene import compute_axes, select_gaussians
from gsvln.shared.errors import UserError
from gsvln.shared.geometry import compute_heading, normalize_vectors

CUT_ABOVE_VIEWPOINT_M = 0.4
FRAMES_PER_STEP = 10
BUSY_MESSAGE = "Working…"


class ClientSession:
    """The viewer of one `client`, which displays `viewer_data`. Call `open_scan` before anything else."""

    _layout: ScanLayout

    def __init__(self, client: viser.ClientHandle, viewer_data: ViewerData) -> None:
        self._client = client
        self._scene = client.scene
        self._data = viewer_data
        self._lock = threading.Lock()  # viser runs callbacks in a thread pool.
        self._episodes: dict[str, DisplayedTrajectory] = {}  # by option of the Episode dropdown
        self._query_result: QueryResult | None = None
        self._frame = 0
        self.controls = ControlPanel(client.gui, viewer_data.maps.scans, bool(viewer_data.trajectories))

    def open_scan(self, scan: str, viewpoint: str | None) -> None:
        """Display `viewpoint` of `scan`, or else the whole scan, and start to handle the controls' events."""
        controls = self.controls
        controls.scan.value = scan
        self._layout = self._data.load_layout(scan)
        for register_callback, callback in (
            (controls.scan.on_update, self._show_scan),
            (controls.viewpoint.on_update, self._show_viewpoint),
            (controls.view.on_update, self._update_view),
            (controls.colour.on_update, self._draw_map),
            (controls.cut_height.on_update, self._draw_map),
            (controls.query_form.on_submit, self._run_query),
            (controls.find_button.on_click, self._run_query),
            (controls.outcome.on_update, self._filter_episodes),
            (controls.episode.on_update, self._show_episode),
            (controls.step.on_update, self._show_step),
        ):
            register_callback(partial(self._handle_event, callback))
        self._run_callback(partial(self._show_scan, viewpoint))

    def advance_playback(self) -> None:
        """Show the next frame if Play is checked, unless a callback is running."""
        if self.controls.play.value and not self._lock.locked():
            self._run_callback(self._show_next_frame)

    def _handle_event(self, callback: Callable[[], None], event: viser.GuiEvent) -> None:
        if event.client:  # An event without a client is the result of an assignment in this class.
            self._run_callback(callback)

    def _run_callback(self, callback: Callable[[], None]) -> None:
        with self._lock:
            try:
                callback()
            except (UserError, OSError) as error:
                self._set_status(str(error))

    @property
    def _is_inside(self) -> bool:
        return self.controls.view.value == FROM_INSIDE

    # A dropdown's value may still be an option of the previous scan, which is treated as no selection.

    def _get_selected_episode(self) -> DisplayedTrajectory | None:
        return self._episodes.get(self.controls.episode.value)

    def _get_displayed_node(self) -> int | None:
        """Return the node whose Gaussians are displayed, or None for the merged scan."""
        displayed = self._get_selected_episode()
        if displayed and self._is_inside:
            path = displayed.trajectory.path
            return path[min(round(self._frame / FRAMES_PER_STEP), len(path) - 1)]
        viewpoint = self.controls.viewpoint.value
        return self._layout.viewpoints.index(viewpoint) if viewpoint in self._layout.viewpoints else None

    def _list_scan_trajectories(self) -> list[DisplayedTrajectory]:
        scan = self._layout.scan
        return [displayed for displayed in self._data.trajectories if displayed.trajectory.episode.scan == scan]

    def _show_scan(self, viewpoint: str | None = None) -> None:
        controls = self.controls
        self._set_status(BUSY_MESSAGE)
        layout = self._data.load_layout(controls.scan.value)
        self._layout = layout
        controls.viewpoint.options = [WHOLE_SCAN, *layout.viewpoints]
        controls.viewpoint.value = viewpoint or WHOLE_SCAN
        heights_m = layout.positions_m[:, 2]
        controls.cut_height.min = np.floor(heights_m.min() - 2)
        controls.cut_height.max = np.ceil(heights_m.max() + 6)
        nodes_m = layout.positions_m + GRAPH_OFFSET_M
        self._scene.add_point_cloud("/nodes", nodes_m, GREY, point_size=0.1, point_shape="circle")
        self._scene.add_line_segments("/edges", layout.edges_m + GRAPH_OFFSET_M, GREY, thickness=0.015)

        outcomes = {displayed.outcome for displayed in self._list_scan_trajectories()}
        failure_options = [ANY_FAILURE] if outcomes - {SUCCESS, NOT_SCORED} else []
        controls.outcome.options = [ALL_OUTCOMES, *failure_options, *sorted(outcomes)]
        self._set_query_result(None)
        self._filter_episodes()

    def _filter_episodes(self) -> None:
        outcome = self.controls.outcome.value
        self._episodes = {
            f"{displayed.trajectory.episode.id}: {displayed.outcome}": displayed
            for displayed in self._list_scan_trajectories()
            if outcome in (ALL_OUTCOMES, displayed.outcome) or (outcome == ANY_FAILURE and displayed.outcome != SUCCESS)
        }
        self.controls.episode.options = [NO_EPISODE, *self._episodes]
        self._show_episode()

    def _show_viewpoint(self) -> None:
        if self._is_inside and self._get_selected_episode():  # The camera would otherwise follow the trajectory.
            self.controls.episode.value = NO_EPISODE
        self._show_episode()

    def _show_episode(self) -> None:
        displayed = self._get_selected_episode()
        self._scene.remove_by_name(EPISODE_NODE)
        self.controls.caption.content = format_caption(displayed) if displayed else ""
        self.controls.step.value = 0
        self._frame = 0
        if displayed:
            self.controls.step.max = max(len(displayed.trajectory.path) - 1, 1)
            draw_trajectory(self._scene, self._data, self._layout, displayed)
        self._update_view()

    def _update_view(self) -> None:
        displayed = self._get_selected_episode()
        node = self._get_displayed_node()
        positions_m = self._layout.positions_m
        if not self._is_inside:
            if displayed:
                positions_m = positions_m[[*displayed.trajectory.path, *displayed.trajectory.episode.path]]
            elif node is not None:
                positions_m = positions_m[[node]]
            self._show_from_above(positions_m, float(positions_m[:, 2].max()), margin_m=6.0)
        elif not displayed:
            node = node or 0
            self.controls.viewpoint.value = self._layout.viewpoints[node]
            look_along_heading(self._client, positions_m[node], 0.0)
        self._draw_agent()
        self._draw_map()

    def _show_from_above(self, points_m: Points, viewpoint_height_m: float, margin_m: float) -> None:
        """Frame `points_m`, and cut the ceiling above `viewpoint_height_m`."""
        self.controls.cut_height.value = round(viewpoint_height_m + CUT_ABOVE_VIEWPOINT_M, 1)
        look_from_above(self._client, points_m, margin_m)

    def _show_step(self) -> None:
        self._show_frame(self.controls.step.value * FRAMES_PER_STEP)

    def _show_next_frame(self) -> None:
        if displayed := self._get_selected_episode():
            frame_count = len(displayed.trajectory.path) * FRAMES_PER_STEP
            self._show_frame((self._frame + 1) % frame_count)
            self.controls.step.value = self._frame // FRAMES_PER_STEP

    def _show_frame(self, frame: int) -> None:
        previous_node = self._get_displayed_node()
        self._frame = frame
        self._draw_agent()
        if self._get_displayed_node() != previous_node:
            self._draw_map()

    def _draw_agent(self) -> None:
        displayed = self._get_selected_episode()
        if not displayed:
            return
        points_m = self._layout.positions_m[list(displayed.trajectory.path)]
        steps = np.arange(len(points_m))
        step = self._frame / FRAMES_PER_STEP  # fractional during a move
        position_m = np.array([np.interp(step, steps, coordinates_m) for coordinates_m in points_m.T])
        self._scene.add_icosphere(f"{EPISODE_NODE}/agent", 0.2, BLUE, position=position_m, visible=not self._is_inside)
        if self._is_inside:
            headings = np.unwrap([displayed.trajectory.episode.heading, *compute_heading(np.diff(points_m, axis=0))])
            turn_progress = int(step) + min(2 * (step % 1), 1)  # The agent turns during the first half of a move.
            look_along_heading(self._client, position_m, float(np.interp(turn_progress, steps, headings)))

    def _run_query(self) -> None:
        if text := self.controls.query.value.strip():
            self._set_status(BUSY_MESSAGE)
            self._set_query_result(self._data.run_query(text, self._layout.scan))
            self.controls.colour.value = "query"
            self._draw_map()

    def _set_query_result(self, result: QueryResult | None) -> None:
        controls = self.controls
        self._query_result = result
        matches = result.matches if result else []
        controls.match_group.visible = bool(matches)
        while controls.match_buttons:
            controls.match_buttons.pop().remove()
        with controls.match_group:
            for rank, match in enumerate(matches, 1):
                button = self._client.gui.add_button(f"{rank}. {match.name}, confidence {match.confidence:.2f}")
                button.on_click(partial(self._handle_event, partial(self._show_match, match)))
                controls.match_buttons.append(button)

    def _show_match(self, match: Match) -> None:
        layout = self._layout
        if match.scan != layout.scan:
            return
        match_m = match.position - layout.origin_m
        viewpoint_m = layout.positions_m[layout.viewpoints.index(match.viewpoint)]
        if self._is_inside:
            self.controls.viewpoint.value = match.viewpoint
            self.controls.episode.value = NO_EPISODE
            self._show_episode()
            look_along_direction(self._client, viewpoint_m, normalize_vectors(match_m - viewpoint_m))
        else:
            self.controls.viewpoint.value = WHOLE_SCAN
            self._show_from_above(match_m[None], float(viewpoint_m[2]), margin_m=4.0)
            self._draw_map()

    def _draw_map(self) -> None:
        scan = self._layout.scan
        node = self._get_displayed_node()
        gaussians = self._data.load_gaussians(scan, None if node is None else self._layout.viewpoints[node])
        if not gaussians:
            self._scene.remove_by_name("/map")
            self._set_status("This shard contains only tokens, so only its graph is shown.")
            return

        is_visible = (gaussians.means_m[:, 2] < self.controls.cut_height.value) | self._is_inside
        colouring: str = self.controls.colour.value
        notice = ""
        if colouring == "instance":
            gaussians = colour_by_instance(gaussians)
        elif colouring == "object":
            gaussians = colour_by_object(gaussians, self._data.load_object_ids(scan))
        elif colouring == "query" and self._query_result:
            result = self._query_result
            gaussians = colour_by_confidence(gaussians, result.confidences)
            # A good match stays visible above the cut, as a ceiling lamp would be.
            is_visible |= (result.confidences >= MIN_MATCH_CONFIDENCE)[gaussians.instance_ids]
            colouring = f"match to “{result.text}”"
            notice = "" if result.matches else "No good match. "
        elif colouring == "query":
            colouring = "photo"
            notice = "Type a query. "

        gaussians = select_gaussians(gaussians, is_visible)
        scaled_axes = (compute_axes(gaussians) * gaussians.scales_m[:, None]).astype(np.float32)  # (gaussian, 3, 3)
        covariances = scaled_axes @ scaled_axes.mT
        opacities = gaussians.opacities[:, None]
        self._scene.add_gaussian_splats("/map", gaussians.means_m, covariances, gaussians.colours, opacities)
        self._set_status(f"{notice}{len(opacities):,} Gaussians, coloured by {colouring}.")

    def _set_status(self, text: str) -> None:
        self.controls.status.content = format_paragraph(html.escape(text))
