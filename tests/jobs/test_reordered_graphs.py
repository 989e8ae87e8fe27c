"""The order of a connectivity file's entries does not change any result with existing shards and runs."""

import json

import h5py
import matplotlib
import numpy as np
import pytest

from gsvln import Agent, Environment, Maps
from gsvln.jobs.viewer.data import ViewerData, load_displayed_trajectories
from gsvln.navigator.evaluation.evaluator import Evaluator
from gsvln.navigator.runs.directory import RunDirectory
from gsvln.shared.data import DataDirectory, PathOverrides
from gsvln.shared.files import read_json, write_json
from gsvln.shared.store.directory import open_shard
from tests.helpers.fakes import write_random_shards
from tests.helpers.graph_files import permute_entries, shuffle_graphs


@pytest.fixture
def shuffled_data(data):
    shuffle_graphs(data)
    return data


def assert_equal_weights(run_directory, expected_directory):
    expected_weights = RunDirectory(expected_directory).load_policy("last").state_dict()
    for name, tensor in RunDirectory(run_directory).load_policy("last").state_dict().items():
        assert tensor.equal(expected_weights[name]), name


def test_training_writes_the_same_checkpoint(command, gsvln, trained, shuffled_data, tmp_path):
    assert gsvln(*command(tmp_path / "run", "--data", shuffled_data))[0] == 0
    assert_equal_weights(tmp_path / "run", trained)


def test_a_run_resumes_with_the_same_fingerprints(command, gsvln, run, shuffled_data):
    expected_inputs = read_json(run / "run.json")["inputs"]
    assert gsvln(*command(run, "--data", shuffled_data, "--budget.steps=26"))[0] == 0
    assert read_json(run / "run.json")["inputs"] == expected_inputs


def test_eval_writes_the_same_predictions_under_the_same_name(gsvln, run, shuffled_data):
    assert gsvln("eval", "--run", run)[0] == 0
    expected_predictions = read_json(run / "val_unseen.json")
    (run / "val_unseen.json").unlink()
    assert gsvln("eval", "--run", run, "--data", shuffled_data)[0] == 0
    assert read_json(run / "val_unseen.json") == expected_predictions


def test_the_report_is_the_same(gsvln, run, shuffled_data, monkeypatch):
    monkeypatch.setitem(matplotlib.rcParams, "svg.hashsalt", "fixed")  # SVG element ids are random by default.
    assert gsvln("report", run)[0] == 0
    expected_page = (run / "report.html").read_text()
    (run / "report.html").unlink()
    assert gsvln("report", run, "--data", shuffled_data)[0] == 0
    assert (run / "report.html").read_text() == expected_page


def test_the_viewer_draws_paths_at_their_viewpoints(houses, noise_maps, run, shuffled_data):
    evaluator = Evaluator.from_run(RunDirectory(run), overrides=PathOverrides(shuffled_data))
    viewer_data = ViewerData(Maps(noise_maps), evaluator.data, load_displayed_trajectories(evaluator))
    episode = viewer_data.trajectories[0].trajectory.episode
    layout = viewer_data.load_layout(episode.scan)
    expected_path = read_json(houses.data / "annotations/R2R_val_unseen.json")[0]["path"]
    assert [layout.viewpoints[node] for node in episode.path] == expected_path


def test_compare_accepts_runs_whose_shards_have_different_row_orders(command, gsvln, run, shuffled_data, tmp_path):
    maps = write_random_shards(DataDirectory(shuffled_data), tmp_path / "maps")
    other_run = tmp_path / "other"
    assert gsvln(*command(other_run, "--data", shuffled_data, "--maps", maps, "--budget.steps=2"))[0] == 0
    status, output, messages = gsvln("compare", run, other_run, "--json")
    assert status == 0, messages
    expected_spl = json.loads(gsvln("eval", "--run", other_run, "--json")[1])["spl"]
    assert json.loads(output)["metrics"]["spl"]["b"] == pytest.approx(expected_spl)


def test_the_python_api_gives_the_same_candidates_and_routes(houses, noise_maps, trained, shuffled_data):
    results = []
    for data_directory in (houses.data, shuffled_data):
        environment = Environment(data_directory, noise_maps)
        agent = Agent(trained, data_directory)
        observations = [environment.reset(episode_id) for episode_id in environment.ids]
        routes = [agent.navigate(obs.instruction, obs.scan, obs.viewpoint, obs.heading) for obs in observations[:4]]
        results.append((observations, routes))
    assert results[0] == results[1]


def test_speak_writes_the_same_instructions(houses, noise_maps, gsvln, shuffled_data, tmp_path):
    flags = ["--maps", noise_maps, "--steps=2", "--batch=4", "--count=20"]
    assert gsvln("speak", "--data", houses.data, "--out", tmp_path / "expected.jsonl", *flags)[0] == 0
    assert gsvln("speak", "--data", shuffled_data, "--out", tmp_path / "actual.jsonl", *flags)[0] == 0
    assert (tmp_path / "actual.jsonl").read_text() == (tmp_path / "expected.jsonl").read_text()


def test_import_joins_features_to_maps_by_viewpoint(houses, noise_maps, gsvln, shuffled_data, tmp_path):
    viewpoints = houses.graph("house0").viewpoints
    with h5py.File(tmp_path / "views.hdf5", "w") as file:
        for node, viewpoint in enumerate(viewpoints):
            file[f"house0_{viewpoint}"] = np.eye(64, dtype=np.float32)[[node] * 36]
    flags = ["--data", shuffled_data, "--scans=house0", "--with-maps", noise_maps, "--out", tmp_path / "maps"]
    assert gsvln("import", tmp_path / "views.hdf5", *flags)[0] == 0
    with open_shard(tmp_path / "maps", "house0") as shard:
        assert [shard.tokens(viewpoint).view_clip[0].argmax() for viewpoint in viewpoints] == [*range(len(viewpoints))]


def test_maps_leaves_a_finished_shard_unchanged(job):
    path = DataDirectory(job.data).get_graph_path("house0")
    entries = read_json(path)
    write_json(path, permute_entries(entries, range(len(entries))[::-1]))
    expected_bytes = job.shard.read_bytes()
    assert job.run_build() == {}
    assert job.shard.read_bytes() == expected_bytes


def test_position_only_graphs_train_the_same_checkpoint(command, gsvln, trained, data, tmp_path):
    for path in data.glob("connectivity/*_connectivity.json"):
        entries = read_json(path)
        for entry in entries:
            entry["pose"] = (np.reshape(entry["pose"], (4, 4)) * [0, 0, 0, 1]).ravel().tolist()
        write_json(path, entries)
    assert gsvln(*command(tmp_path / "run", "--data", data))[0] == 0
    assert_equal_weights(tmp_path / "run", trained)
