"""Fixtures of the tests of commands: tiny runs, real maps and a finished map job."""

import shutil

import pytest

from gsvln.jobs.cli import main
from gsvln.preprocess.cache_plan.tasks import MapBuildSpec
from gsvln.preprocess.job import build_maps
from gsvln.preprocess.worker import MapWorker
from gsvln.shared.files import read_json, write_json
from tests.helpers.browser import page, runs, tower  # noqa: F401
from tests.helpers.fakes import LIGHT_CONFIG, MARKUP, TINY_TRAIN_FLAGS, copy_first_viewpoints
from tests.helpers.map_job import MapJob


def run_successfully(arguments):
    assert main([str(argument) for argument in arguments]) == 0


@pytest.fixture(scope="session")
def command(houses, noise_maps):
    """Return a function that builds the arguments of a tiny training run."""

    def build_arguments(run, *flags):
        return ["train", "--data", houses.data, "--maps", noise_maps, "--run", run, *TINY_TRAIN_FLAGS, *flags]

    return build_arguments


@pytest.fixture(scope="session")
def trained(command, tmp_path_factory):
    """Return a read-only tiny run."""
    run_path = tmp_path_factory.mktemp("run")
    run_successfully(command(run_path))
    return run_path


@pytest.fixture
def run(trained, tmp_path):
    """Return a writable copy of the tiny run."""
    return shutil.copytree(trained, tmp_path / "run")


@pytest.fixture(scope="session")
def seeds(command, tmp_path_factory):
    """Return a directory with the runs 0 and 1, two seeds of one experiment of 2 steps."""
    directory = tmp_path_factory.mktemp("seeds")
    for seed in "01":
        run_successfully(command(directory / seed, f"--train.seed={seed}", "--budget.steps=2"))
    return directory


@pytest.fixture(scope="session")
def worker():
    """Return a map worker with the light settings."""
    return MapWorker(MapBuildSpec.from_config(LIGHT_CONFIG), "cpu", 2)


@pytest.fixture(scope="session")
def house_maps(houses, worker, tmp_path_factory):
    """Return real maps of both houses, built with the light settings."""

    def execute_serially(tasks, _):
        return [result for task in tasks for result in worker.run_tasks([task])]

    maps = tmp_path_factory.mktemp("house-maps")
    build_maps(houses, houses.scan_ids, MapBuildSpec.from_config(LIGHT_CONFIG), maps, execute_serially)
    return maps


@pytest.fixture(scope="session")
def mapped_run(command, houses, house_maps, tmp_path_factory):
    """Return a run on every level of the real maps. The first instruction of val_unseen contains HTML markup."""
    directory = tmp_path_factory.mktemp("mapped")
    data = shutil.copytree(houses.data, directory / "data", ignore=shutil.ignore_patterns("scans"))
    path = data / "annotations" / "R2R_val_unseen.json"
    records = read_json(path)
    records[0]["instructions"][0] = MARKUP
    write_json(path, records)
    level_flags = ["--model.levels", "scene", "view", "instance", "surroundings"]
    run_successfully(command(directory / "run", "--data", data, "--maps", house_maps, *level_flags))
    return directory / "run"


@pytest.fixture(scope="session")
def finished(houses, worker, tmp_path_factory):
    """Return a read-only finished map job of two viewpoints."""
    directory = tmp_path_factory.mktemp("job")
    copy_first_viewpoints(houses, directory / "data", 2)
    map_job = MapJob(directory, worker)
    map_job.run_build()
    return map_job


@pytest.fixture
def job(finished, worker, tmp_path):
    """Return a writable copy of the finished job, in another directory and with new modification times."""
    shutil.copytree(finished.maps.parent, tmp_path / "moved", copy_function=shutil.copyfile)
    return MapJob(tmp_path / "moved", worker)
