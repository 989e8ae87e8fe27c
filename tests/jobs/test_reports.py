"""Tests of the run report and the maps report, in headless Chromium."""

import io
import json
import re

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from gsvln.jobs.report.curves import plot_curves
from gsvln.navigator import rollout
from gsvln.navigator.data.episodes import Episode
from gsvln.navigator.environment.tasks import TASKS
from gsvln.navigator.evaluation.metrics import Scorer
from gsvln.navigator.evaluation.predictions import Trajectory
from gsvln.navigator.training.metrics_logger import MetricsLogger
from gsvln.shared.data import DataDirectory
from gsvln.shared.files import read_json
from tests.helpers.fakes import MARKUP

LOGIT_POLICY = "tests.helpers.logit_policy:LogitPolicy"
PHONE_VIEWPORT_SIZE = {"width": 390, "height": 800}


@pytest.fixture
def open_report(page, gsvln, tmp_path):
    """Return a function that writes a run's report, opens it in `page`, and returns its serialized episodes."""

    def write_and_open(run, *flags):
        path = tmp_path / "run.html"
        path.unlink(missing_ok=True)
        status, _, messages = gsvln("report", run, "--out", path, *flags)
        assert status == 0, messages
        page.goto("about:blank")
        page.goto(path.as_uri())
        return json.loads(page.locator("#data").text_content())["episodes"]

    return write_and_open


def open_episode(page, episode, step=""):
    """Navigate to `episode` at `step`, which counts from 1, or else at its default step."""
    page.evaluate("hash => location.hash = hash", f"episode={episode['id']}&step={step}")
    expect(page.locator("#summary b")).to_have_text(f"{episode['id']}: {episode['outcome']}")


def assert_scores_sum_to_logits(episodes):
    for episode in episodes:
        for step in episode["steps"]:
            probabilities = np.array([row[2] for row in step["actions"]])
            weights = np.exp([sum(row[3:]) for row in step["actions"]])
            assert probabilities / probabilities.sum() == pytest.approx(weights / weights.sum(), abs=0.13)


@pytest.mark.parametrize("task", TASKS)
def test_a_failure_opens_at_its_first_wrong_step_on_desktop_and_phone(task, runs, page, open_report, tmp_path):
    episodes = open_report(runs[task], "--episodes=40")
    result = read_json(runs[task] / "val_unseen.metrics.json")
    expect(page.locator("#metrics")).to_contain_text(f"SPL ↑Success weighted by path length{result['spl']:.1f} %")
    failure_count = round(result["episodes"] * (1 - result.get("rgs", result["sr"]) / 100))
    expect(page.locator("#outcome")).to_contain_text(re.compile(rf"any failure \((\d+ of )?{failure_count}\)"))

    failure = next(
        episode
        for episode in episodes
        if episode["outcome"] != "success"
        and episode["steps"][episode["errorStep"]]["instances"]
        and len(episode["trajectory"]) > 1
    )
    open_episode(page, failure)
    expect(page.locator("#steps a.error[aria-current]")).to_have_text(str(failure["errorStep"] + 1))
    expect(page.locator("#actions")).to_contain_text("teacher)")
    expect(page.locator("#panorama image")).to_have_count(2)
    expect(page.locator("#top-down .trajectory")).to_have_count(len(failure["trajectory"]) - 1)
    expect(page.locator("#top-down .start")).to_have_count(1)
    assert page.locator("#panorama .instance").count() > 0
    assert page.locator("#top-down .ground-truth").count() > 0
    page.screenshot(path=tmp_path / "desktop.png", full_page=True)
    page.set_viewport_size(PHONE_VIEWPORT_SIZE)
    page.screenshot(path=tmp_path / "phone.png", full_page=True)
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE_VIEWPORT_SIZE["width"]
    assert_scores_sum_to_logits(episodes)

    if task == "reverie":
        episode = next(episode for episode in episodes if episode["objects"]["predicted"] is not None)
        open_episode(page, episode, episode["stopStep"] + 1)
        expected_text = "target {target} · predicted {predicted}".format(**episode["objects"])
        expect(page.locator("#summary")).to_contain_text(expected_text)
        expect(page.locator("#panorama .predicted")).to_have_count(1)


def test_a_policy_that_returns_only_logits_is_reported_without_attribution(
    command, house_maps, gsvln, page, open_report, tmp_path
):
    run = tmp_path / "run"
    assert gsvln(*command(run, "--maps", house_maps, "--model.policy", LOGIT_POLICY, "--budget.steps=2"))[0] == 0
    episodes = open_report(run, "--episodes=10")
    expect(page.locator("#actions th")).to_have_text(["Action", "%", "logit"])
    expect(page.locator("#actions tr").nth(1).locator("td")).to_have_count(3)
    expect(page.locator("#panorama image")).to_have_count(2)
    expect(page.locator("#panorama .instance")).to_have_count(0)
    expect(page.locator("#attention-legend")).to_be_hidden()
    expect(page.locator("#instance-legend")).to_be_hidden()
    page.screenshot(path=tmp_path / "custom.png", full_page=True)
    assert_scores_sum_to_logits(episodes)


def test_jumps_and_the_step_limit_are_labelled(run, page, open_report, monkeypatch):
    def select_first_unvisited_node(output, *_):
        return 1 + output.logits[:, 1:].isfinite().max(1).indices

    monkeypatch.setattr(rollout, "_select_action", select_first_unvisited_node)
    episodes = open_report(run, "--episodes=6")
    for episode in episodes:
        visited_nodes = set()
        for step in episode["steps"]:
            visited_nodes.add(step["node"])
            assert visited_nodes.isdisjoint(row[0] for row in step["actions"])

    episode = episodes[-1]
    open_episode(page, episode, len(episode["steps"]))
    expect(page.locator("#step-description")).to_contain_text("reached the step limit")
    expect(page.locator("#actions .selected")).to_have_count(0)
    is_jump = [[step["action"], 0] in [row[:2] for row in step["actions"]] for step in episode["steps"]]
    open_episode(page, episode, is_jump.index(True) + 1)
    expect(page.locator("#actions .selected")).to_contain_text("jump, selected")
    expect(page.locator("#panorama-notice")).to_contain_text("nothing to render")


def test_the_url_restores_the_state_and_an_exact_id_takes_precedence(mapped_run, page, open_report):
    first, *_, last = open_report(mapped_run)
    expect(page.locator("#actions th")).to_have_text(["Action", "%", "2D", "scene", "view", "instance", "global"])
    for episode in (first, last):
        page.select_option("#episodes", episode["id"])
    page.locator("#steps a").last.click()
    for navigate, episode in ((page.reload, last), (page.go_back, last), (page.go_back, first)):
        navigate()
        expect(page.locator("#episodes")).to_have_value(episode["id"])
        expect(page.locator("#summary")).to_contain_text(f"{episode['id']}:")

    page.fill("#search", first["id"])
    expect(page.locator("#episodes option")).to_have_count(1)
    page.fill("#search", "<script>")
    expect(page.locator("#instruction")).to_have_text(MARKUP)
    page.evaluate("location.hash = 'episode=none'")
    expect(page.locator("#not-found")).to_be_visible()
    expect(page.locator("#not-found")).to_contain_text("--episode")
    episodes = open_report(mapped_run, "--episodes=1", "--episode", last["id"])
    assert last["id"] in [episode["id"] for episode in episodes]


def test_an_unknown_episode_id_is_rejected(run, gsvln):
    assert "has no val_unseen episode" in gsvln("report", run, "--episode=none")[2]


def test_the_top_down_view_shows_the_storey_of_the_agent(run, tower, page, open_report, tmp_path):
    episodes = open_report(run, "--data", tower, "--maps", tower)
    for episode, is_upstairs in zip(episodes[:2], (False, True), strict=True):
        open_episode(page, episode, 1)
        screenshot = page.locator("#top-down").screenshot(path=tmp_path / f"{episode['id']}.png")
        red, _, blue = np.asarray(Image.open(io.BytesIO(screenshot)).convert("RGB")).mean((0, 1))
        assert (blue > red) == is_upstairs
    expect(page.locator("#top-down .goal")).to_have_count(1)


def test_a_split_without_ground_truth_shows_no_goal_or_teacher(run, tower, page, open_report):
    open_report(run, "--data", tower, "--maps", tower, "--split=test")
    expect(page.locator("#top-down .start")).to_have_count(1)
    expect(page.locator("#top-down .goal")).to_have_count(0)
    assert "teacher" not in page.locator("#episode").inner_text()


@pytest.mark.parametrize(
    ("path", "expected_outcome"),
    [
        ((0,), "success"),
        ((0, 1, 2, 3), "began at the goal and left"),
        ((0, 1, 2, 3, 2, 3), "passed the goal"),
        ((4, 3), "never reached the goal"),
    ],
)
def test_only_a_trajectory_that_entered_the_success_radius_has_passed_the_goal(tower, path, expected_outcome):
    scorer = Scorer(DataDirectory(tower), TASKS["r2r"])
    episode = Episode("loop", "tower", "Go.", (0, 1), 0.0)
    assert scorer.classify_outcome(Trajectory(episode, path)) == expected_outcome


def test_a_curve_is_captioned_with_its_initial_and_final_values(tmp_path):
    with MetricsLogger(tmp_path, 0, True) as logger:
        for step, loss in enumerate((4.92, 5.5, 0.125), 1):
            logger.log_scalars("loss", {"action": loss}, step)
    assert [plot.caption for plot in plot_curves(tmp_path, TASKS["r2r"], 2)] == ["initial 4.92, final 0.125"]


def test_the_maps_report_shows_the_worst_viewpoints_with_photographs(page, house_maps, noise_maps, gsvln, tmp_path):
    def open_maps_report(maps, name, *flags):
        output = gsvln("report", maps, "--out", tmp_path / name, *flags)[1]
        page.goto(f"file://{output.strip()}")

    open_maps_report(house_maps, "maps.html")
    expect(page.locator("tr td:first-child")).to_have_text(["house0", "house1", "All"])
    expect(page.locator("h2")).to_have_text(
        ["Quality by scan", "Lowest coverage", "Lowest PSNR", "Largest depth error"]
    )
    expect(page.locator("figure:has(img[alt=Photograph]) figcaption")).to_have_text(["Photograph"] * 15)
    page.screenshot(path=tmp_path / "maps.png")
    open_maps_report(house_maps, "without_images.html", "--data", tmp_path)
    expect(page.locator("article").first).to_contain_text("images were not found")
    open_maps_report(noise_maps, "without_gaussians.html")
    expect(page.locator("body")).to_contain_text("nothing to render")
