"""Tests of `gsvln view` in headless Chromium, and of its server's access control."""

import io
import re
import shutil
import subprocess
import sys
import urllib.request
from contextlib import contextmanager
from unittest.mock import MagicMock

import numpy as np
import psutil
import pytest
import viser
from PIL import Image
from playwright.sync_api import expect
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from gsvln import Maps
from gsvln.jobs.viewer.data import ViewerData, load_displayed_trajectories
from gsvln.jobs.viewer.private_server import start_private_server
from gsvln.jobs.viewer.session import ClientSession
from gsvln.jobs.viewer.trajectories import GREEN, ORANGE
from gsvln.navigator.evaluation.evaluator import Evaluator
from gsvln.navigator.runs.directory import RunDirectory
from gsvln.shared.data import DataDirectory
from tests.helpers.fakes import MARKUP, wait_until

VIEWPORT_SIZE = {"width": 1000, "height": 760}
CANVAS_WIDTH_PX = 660
NOTIFICATION_HEIGHT_PX = 160  # viser's warning that there is no GPU


@contextmanager
def open_viewer(page, *arguments):
    """Run `gsvln view` with `arguments`, open it in `page`, and finally check that it exits cleanly."""
    page.set_viewport_size(VIEWPORT_SIZE)
    command = [sys.executable, "-m", "gsvln", "view", *arguments, "--port=18231"]
    with psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            page.goto(next(line for line in process.stdout if line.startswith("http")).strip())
            assert {connection.laddr.ip for connection in process.net_connections()} == {"127.0.0.1"}
            expect(page.get_by_text(re.compile("coloured by photo|only tokens"))).to_be_visible()
            yield
        finally:
            process.terminate()
        assert "Traceback" not in process.communicate(timeout=60)[1]
        assert process.returncode == 0


def find_control(page, label):
    return page.locator(f"xpath=//label[.='{label}']/following::input[1]")


def select_option(page, label, option):
    find_control(page, label).click()
    page.get_by_role("option", name=option, exact=isinstance(option, str)).first.click()


def submit_query(page, text):
    find_control(page, "Query").fill(text)
    find_control(page, "Query").press("Enter")


def capture_canvas(page, path):
    """Save a screenshot to `path`, and return the RGB pixels of its 3D canvas."""
    image = Image.open(io.BytesIO(page.screenshot(path=path))).convert("RGB")
    return np.asarray(image, float)[NOTIFICATION_HEIGHT_PX:, :CANVAS_WIDTH_PX]


def has_colours(pixels, colours):
    return all((np.abs(pixels - colour).sum(-1) < 70).sum() > 40 for colour in colours)


def compute_max_chroma(pixels):
    return np.ptp(pixels, axis=-1).max()


def compute_blue_minus_red(pixels):
    red, _, blue = pixels.mean((0, 1))
    return blue - red


def test_a_query_highlights_only_objects_that_are_in_the_scan(page, house_maps, tmp_path):
    with open_viewer(page, house_maps):
        wait_until(lambda: (capture_canvas(page, tmp_path / "photo.png") < 230).any(-1).mean() > 0.15)
        assert page.locator("canvas").first.bounding_box()["width"] < find_control(page, "Scan").bounding_box()["x"]

        submit_query(page, "<b>an elephant</b>")
        expect(page.get_by_text(re.compile("No good match.*“<b>an elephant</b>”"))).to_be_visible()
        wait_until(lambda: compute_max_chroma(capture_canvas(page, tmp_path / "no_match.png")) < 60)

        objects = Maps(house_maps).objects("house0")
        submit_query(page, next(scan_object.name for scan_object in objects if scan_object.confidence > 0.6))
        page.get_by_role("button", name=re.compile(r"1\. .*, confidence")).click()
        wait_until(lambda: compute_max_chroma(capture_canvas(page, tmp_path / "match.png")[120:320, 230:430]) > 90)


def test_tabs_have_independent_state(page, noise_maps):
    with open_viewer(page, noise_maps):
        second_page = page.context.new_page()
        second_page.goto(page.url)
        select_option(second_page, "Scan", "house1")
        select_option(second_page, "Viewpoint", re.compile("house1"))
        select_option(page, "Viewpoint", re.compile("house0"))
        expect(find_control(page, "Scan")).to_have_value("house0")
        expect(find_control(second_page, "Viewpoint")).to_have_value(re.compile("house1"))


@pytest.mark.parametrize("task", ["r2r", "r4r", "reverie"])
def test_a_failed_trajectory_is_drawn_from_above_and_replayed_from_inside(task, page, house_maps, runs, tmp_path):
    failure = next(
        displayed
        for displayed in load_displayed_trajectories(Evaluator.from_run(RunDirectory(runs[task])))
        if displayed.outcome != "success" and len(displayed.trajectory.path) > 2
    )
    with open_viewer(page, house_maps, "--run", runs[task]):
        expect(find_control(page, "Scan")).to_have_value(failure.trajectory.episode.scan)
        if task == "r2r":
            select_option(page, "Episode", re.compile(": "))
            expect(page.get_by_text(MARKUP)).to_be_visible()
        select_option(page, "Outcome", "any failure")
        select_option(page, "Episode", f"{failure.trajectory.episode.id}: {failure.outcome}")
        expect(page.get_by_text("→ ground-truth path ● goal")).to_be_visible()
        assert page.get_by_text(re.compile(r"Target \d+\. Predicted")).count() == (task == "reverie")
        wait_until(lambda: has_colours(capture_canvas(page, tmp_path / "above.png"), (GREEN, ORANGE)))

        select_option(page, "View", "from inside")
        wait_until(lambda: (capture_canvas(page, tmp_path / "inside.png") < 250).any(-1).mean() > 0.9)
        initial_pixels = capture_canvas(page, tmp_path / "inside.png")
        page.mouse.move(300, 300)
        page.mouse.down()
        page.mouse.move(450, 300, steps=3)
        page.mouse.up()
        wait_until(lambda: np.abs(capture_canvas(page, tmp_path / "turned.png") - initial_pixels).mean() > 3)

        find_control(page, "Play").check()
        wait_until(lambda: find_control(page, "Step").input_value() != "0")


def test_a_copied_run_with_a_custom_policy_is_viewed_only_with_trust(page, command, gsvln, noise_maps, tmp_path):
    policy = "tests.helpers.logit_policy:LogitPolicy"
    assert gsvln(*command(tmp_path / "original", "--model.policy", policy, "--budget.steps=2"))[0] == 0
    run = shutil.copytree(tmp_path / "original", tmp_path / "copy")
    assert "--trust" in gsvln("view", noise_maps, "--run", run)[2]
    with open_viewer(page, noise_maps, "--run", run, "--trust", policy):
        select_option(page, "Episode", re.compile(": "))
        expect(page.get_by_text("→ trajectory ● stop")).to_be_visible()


def test_selecting_an_episode_shows_its_storey(page, run, tower, tmp_path):
    with open_viewer(page, tower, "--run", run, "--data", tower):
        wait_until(lambda: compute_blue_minus_red(capture_canvas(page, tmp_path / "upstairs.png")) > 3)
        select_option(page, "Episode", re.compile("2_0"))
        wait_until(lambda: compute_blue_minus_red(capture_canvas(page, tmp_path / "downstairs.png")) < -3)


def test_a_viewpoint_of_the_previous_scan_is_treated_as_no_selection(house_maps):
    viewer_data = ViewerData(Maps(house_maps), DataDirectory(), [])
    client = MagicMock()
    client.gui.add_dropdown.side_effect = lambda _, options: MagicMock(value=options[0])
    client.gui.add_slider.side_effect = lambda *_: MagicMock(value=0)
    client.camera.aspect = 1.0
    session = ClientSession(client, viewer_data)
    session.open_scan("house0", None)
    session.controls.viewpoint.value = viewer_data.load_layout("house1").viewpoints[0]
    session._show_viewpoint()
    assert "Gaussians" in session.controls.status.content


def test_the_server_accepts_only_same_origin_requests_with_its_token():
    server, url = start_private_server(18331)
    origin, token = url.rstrip("/").rsplit("/", 1)
    websocket_url = origin.replace("http", "ws")
    options = {"subprotocols": [f"viser-v{viser.__version__}"], "proxy": None}
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    rejected_requests = [("", origin), ("", None), (token[:-1], origin), (token, "http://elsewhere.example")]
    try:
        with connect(f"{websocket_url}/{token}", origin=origin, **options) as websocket, opener.open(url) as response:
            assert websocket.recv(60)
            assert response.status == 200
        for path, origin_header in rejected_requests:
            with pytest.raises(InvalidStatus, match="403"):
                connect(f"{websocket_url}/{path}", origin=origin_header, **options)
        with pytest.raises(OSError, match="403"):
            opener.open(origin)
    finally:
        server.stop()
