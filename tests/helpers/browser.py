"""Fixtures for the reports and the viewer, in headless Chromium. Tests save screenshots in their `tmp_path`."""

import shutil

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

from gsvln.jobs.cli import main
from gsvln.shared.files import write_json
from gsvln.shared.graph_io import write_graph
from gsvln.shared.graphs import Graph
from gsvln.shared.records import Gaussians
from gsvln.shared.store import TierData, write_shard
from tests.helpers.fakes import FEATURE_DIM
from tests.helpers.synthetic import make_random_tokens

CHROMIUM_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--use-angle=swiftshader",
    "--enable-unsafe-swiftshader",
]
LOCAL_URL_PREFIXES = ("file:", "data:", "blob:", "http://127.0.0.1:")
TIMEOUT_MS = 60_000
STOREY_COLOURS = ((0.9, 0.6, 0.2), (0.2, 0.5, 0.9))  # orange downstairs, blue upstairs

expect.set_options(timeout=TIMEOUT_MS)


@pytest.fixture
def page():
    """Yield a browser page, then check that it raised no error, ran no injected script and made no remote request."""
    chromium_path = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium_path:
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        context = playwright.chromium.launch(executable_path=chromium_path, args=CHROMIUM_FLAGS).new_context()
        context.set_default_timeout(TIMEOUT_MS)
        errors = []
        requested_urls = []
        context.on("weberror", lambda error: errors.append(error.error))
        context.on("request", lambda request: requested_urls.append(request.url))
        page = context.new_page()
        yield page
        assert errors == []
        assert page.evaluate("window.ran") is None  # The script in MARKUP sets it.
        assert [url for url in requested_urls if not url.startswith(LOCAL_URL_PREFIXES)] == []


@pytest.fixture(scope="session")
def runs(command, house_maps, mapped_run, tmp_path_factory):
    """Return the path of a run on real maps for every task."""
    run_paths = {"r2r": mapped_run}
    for task in ("r4r", "reverie"):
        run_paths[task] = tmp_path_factory.mktemp(task)
        arguments = command(run_paths[task], "--maps", house_maps, "--task", task, "--budget.steps=12")
        assert main([str(argument) for argument in arguments]) == 0
    return run_paths


@pytest.fixture(scope="session")
def tower(tmp_path_factory):
    """Return a directory with the data and maps of a scan of two storeys, whose floors differ in colour."""
    directory = tmp_path_factory.mktemp("tower")
    cells = np.argwhere(np.ones((2, 6, 29)))[:, ::-1]  # (x, y, storey) of 174 viewpoints per storey
    graph = make_tower_graph(cells)
    write_graph(directory / "connectivity/tower_connectivity.json", graph)

    rng = np.random.default_rng(0)
    gaussians = TierData({"fit": {"face_size": 224}}, [make_floor(STOREY_COLOURS[storey]) for storey in cells[:, 2]])
    tokens = TierData({}, [make_random_tokens(rng, 2, FEATURE_DIM) for _ in cells])
    write_shard(directory / "tower.h5", "tower", graph.viewpoints, graph.positions_m, gaussians, tokens)

    records = []
    for path_id, (start, goal) in enumerate([(3, 178), (180, 31), (0, 1)]):
        path = [graph.viewpoints[node] for node in graph.find_shortest_path(start, goal)]
        records.append({"path_id": path_id, "scan": "tower", "path": path, "heading": 0, "instructions": ["Go."]})
    write_json(directory / "annotations/R2R_val_unseen.json", records)
    write_json(directory / "annotations/R2R_test.json", [record | {"path": record["path"][:1]} for record in records])
    return directory


def make_tower_graph(cells):
    """Return a grid with 2 m between `cells` and 3 m between storeys, which one staircase joins."""
    poses = np.tile(np.eye(4), (len(cells), 1, 1))
    poses[:, :3, 3] = cells * [2, 2, 3]
    adjacent = np.abs(cells[:, None] - cells) @ [1, 1, 9] == 1
    adjacent[0, 175] = True
    adjacent[175, 0] = True
    return Graph("tower", tuple(f"v{node}" for node in range(len(cells))), poses, adjacent)


def make_floor(colour):
    """Return 5 x 5 flat, opaque Gaussians of `colour`, 1.5 m below their viewpoint."""
    means_m = np.argwhere(np.ones((5, 5, 1))) * 0.4 - [0.8, 0.8, 1.5]
    count = len(means_m)
    scales_m = np.tile([0.25, 0.25, 0.01], (count, 1))
    quaternions = np.tile([1.0, 0, 0, 0], (count, 1))
    return Gaussians(means_m, scales_m, quaternions, np.ones(count), np.tile(colour, (count, 1)), np.zeros(count))
