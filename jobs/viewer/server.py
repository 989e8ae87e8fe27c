"""`gsvln view`: validates the inputs, and serves a separate session to every browser tab."""

import time
from collections.abc import Sequence
from pathlib import Path

import viser

from gsvln.jobs.api import Maps
from gsvln.jobs.viewer.data import ViewerData, load_displayed_trajectories
from gsvln.jobs.viewer.private_server import start_private_server
from gsvln.jobs.viewer.session import ClientSession
from gsvln.navigator.evaluation.evaluator import Evaluator
from gsvln.navigator.runs.directory import RunDirectory
from gsvln.shared.data import DataDirectory, PathOverrides, get_generated_graph_directory
from gsvln.shared.store.directory import find_viewpoint_scan

FRAME_SECONDS = 0.1


def serve_viewer(
    maps: Maps,
    scan: str | None,
    viewpoint: str | None,
    run_path: Path | None,
    split: str,
    overrides: PathOverrides,
    port: int,
    trusted: Sequence[str] = (),
) -> None:
    """Print the viewer's URL, and serve it until interrupted.

    Args:
        maps: The shards to display.
        scan: The initial scan. By default that of `viewpoint`, or else of the first trajectory, or else the first.
        viewpoint: The initial viewpoint, or None for the whole scan.
        run_path: The run whose trajectories to display, if any.
        split: The split of those trajectories.
        overrides: The data directories, if not those of the run.
        port: The port on localhost.
        trusted: The import paths of the run's plugins that may be imported.
    """
    if run_path:
        evaluator = Evaluator.from_run(RunDirectory(run_path, trusted), split, overrides=overrides)
        data = evaluator.data
        trajectories = load_displayed_trajectories(evaluator)
    else:
        default_directory = maps.folder if get_generated_graph_directory(maps.folder).is_dir() else Path("data")
        data = DataDirectory(overrides.data or default_directory, overrides.connectivity_dir)
        trajectories = []
    if not scan and viewpoint:
        scan = find_viewpoint_scan(maps.folder, maps.scans, viewpoint)
    if not scan:
        scan = trajectories[0].trajectory.episode.scan if trajectories else maps.scans[0]

    # Raise UserError for an unknown scan or viewpoint, or a missing graph, before the server starts.
    with maps.shard(scan) as shard:
        shard.get_row_index(viewpoint or shard.viewpoints[0])
    if overrides.data or overrides.connectivity_dir:
        data.graph(scan)
    _serve_sessions(ViewerData(maps, data, trajectories), scan, viewpoint, port)


def _serve_sessions(viewer_data: ViewerData, scan: str, viewpoint: str | None, port: int) -> None:
    sessions: dict[int, ClientSession] = {}
    server, url = start_private_server(port)
    server.gui.configure_theme(show_share_button=False, show_logo=False)  # Sharing would publish the scans.
    server.gui.main_panel.dock_right()

    @server.on_client_connect
    def open_session(client: viser.ClientHandle) -> None:
        session = ClientSession(client, viewer_data)
        session.open_scan(scan, viewpoint)
        sessions[client.client_id] = session

    try:
        print(url, flush=True)
        viewer_data.load_gaussians(scan, viewpoint)  # Fills the cache while the browser opens.
        while True:
            time.sleep(FRAME_SECONDS)
            for client_id, session in list(sessions.items()):
                if client_id in server.get_clients():
                    session.advance_playback()
                else:
                    del sessions[client_id]
    except KeyboardInterrupt:  # Ctrl-C is the normal way to exit.
        pass
    finally:
        server.stop()
