"""The maps job resumes, validates its inputs and reports errors. It runs the real models at light settings."""

import json
import re
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from gsvln.jobs.scans import select_scans
from gsvln.preprocess.cache_plan.tasks import MapBuildSpec
from gsvln.preprocess.job import build_maps
from gsvln.preprocess.pooling import pool
from gsvln.preprocess.sources import layouts
from gsvln.preprocess.worker import MapWorker
from gsvln.shared.data import DataDirectory
from gsvln.shared.devices import FLOAT32_ENV_VAR
from gsvln.shared.errors import UserError
from gsvln.shared.files import lock_directory, read_json, write_json
from gsvln.shared.records import Semantics
from gsvln.shared.store import Shard
from tests.helpers.fakes import LIGHT_CONFIG, LIGHT_MAP_FLAGS, DtypeRecorder, assert_same_maps
from tests.helpers.map_job import ALL_STAGES
from tests.helpers.synthetic import make_box_room

THREE_STEP_CONFIG = replace(LIGHT_CONFIG, fit=replace(LIGHT_CONFIG.fit, steps=3))


def run_doctor(gsvln, job):
    return gsvln("doctor", "--data", job.data, "--maps", job.maps, "--no-forecast", *LIGHT_MAP_FLAGS)[1]


def read_info(gsvln, maps_directory):
    return json.loads(gsvln("info", maps_directory, "--json")[1])


def test_finished_maps_stay_valid_after_a_move_and_without_their_images(job):
    expected_bytes = job.shard.read_bytes()
    assert job.run_build() == {}
    shutil.rmtree(job.scan)
    assert job.run_build() == {}
    assert job.shard.read_bytes() == expected_bytes


def test_pooling_reproduces_the_stored_tokens_and_depends_on_the_gaussians(finished):
    with Shard(finished.shard) as shard:
        gaussians = shard.gaussians(shard.viewpoints[0])
        tokens = shard.tokens(shard.viewpoints[0])
    semantics = Semantics.of(tokens)
    for name, actual in vars(pool(gaussians, semantics)).items():
        np.testing.assert_array_equal(actual, getattr(tokens, name))
    opacities = gaussians.opacities * np.where(gaussians.means_m[:, 0] > 0, 0.05, 1)
    changed_tokens = pool(replace(gaussians, means_m=gaussians.means_m * [-1, 1, 1], opacities=opacities), semantics)
    for name in ("scene_features", "scene_geometry", "view_features", "view_geometry", "instance_geometry"):
        assert not np.allclose(getattr(changed_tokens, name), getattr(tokens, name), atol=1e-3, equal_nan=True)


def test_different_settings_neither_reuse_nor_overwrite_a_shard(job):
    expected_bytes = job.shard.read_bytes()
    with pytest.raises(UserError, match=r"fit\.steps: expected 2, got 3.*--rebuild"):
        job.run_build(config=THREE_STEP_CONFIG)
    assert job.shard.read_bytes() == expected_bytes


@pytest.mark.parametrize("rebuild", [False, True])
def test_adding_a_scan_with_different_settings_fails_before_building(job, houses, rebuild):
    spec = MapBuildSpec.from_config(THREE_STEP_CONFIG)
    with pytest.raises(UserError, match=r"house0.h5 was built with different .*: fit\.steps: expected 2, got 3"):
        build_maps(houses, ["house1"], spec, job.maps, lambda *_: pytest.fail("the executor was called"), rebuild)


def test_missing_scans_get_one_message_that_lists_the_present_ones(job, gsvln):
    graph_path = job.data / "connectivity" / "house0_connectivity.json"
    for index in range(89):
        shutil.copyfile(graph_path, graph_path.with_name(f"scan{index}_connectivity.json"))
    status, _, messages = gsvln("maps", "--data", job.data, "--out", job.maps, *LIGHT_MAP_FLAGS)
    assert status == 1
    assert len(messages.splitlines()) == 2
    assert "`make maps SCANS=house0`" in messages
    assert run_doctor(gsvln, job).count("scan0") == 1


def test_a_viewpoint_without_valid_depth_is_reported(job, gsvln, capsys):
    gsvln("info", job.maps)  # Configures logging.
    for name in layouts.list_raw_depth_names(job.viewpoints[1]):
        Image.new("I;16", (320, 256)).save(job.scan / name)
    job.run_build(rebuild=True)
    assert f"{job.viewpoints[1]} had no valid depth" in capsys.readouterr().err
    assert read_info(gsvln, job.maps)["viewpoints_without_depth"] == 1


@pytest.mark.parametrize("forces_float32", [True, False])
def test_maps_and_queries_use_bfloat16_unless_float32_is_forced(worker, bfloat16_cpu, monkeypatch, forces_float32):
    if forces_float32:
        monkeypatch.setenv(FLOAT32_ENV_VAR, "1")
    with DtypeRecorder() as recorder:
        builder = MapWorker(worker.spec, "cpu", 1).builder
        builder.build_maps([make_box_room(64)[0]])
        builder.models.encoder.embed_texts(["a wall"])
    assert torch.float32 in recorder.dtypes
    assert (torch.bfloat16 in recorder.dtypes) != forces_float32


def test_a_changed_image_is_an_error_and_only_its_viewpoint_is_rebuilt(job):
    shutil.copyfile(job.get_depth_path(0), job.get_depth_path(1))
    with pytest.raises(UserError, match=f"{job.get_depth_path(1).name} has changed"):
        job.run_build()
    assert job.run_build(rebuild=True) == {1: ALL_STAGES}
    assert job.run_build() == {}


def test_a_flipped_bit_is_reported_and_only_its_viewpoint_is_rebuilt(job, gsvln):
    with Shard(job.shard) as shard:
        view_features = shard.read_array("tokens", "view_clip")
    content = bytearray(job.shard.read_bytes())
    content[content.index(view_features[1].tobytes()) + 5] ^= 1
    job.shard.write_bytes(content)
    assert re.search(r"house0.h5 is damaged.*--rebuild", run_doctor(gsvln, job))
    assert job.run_build(rebuild=True) == {1: "embeddings tokens"}
    assert "house0.h5" not in run_doctor(gsvln, job)
    job.shard.write_bytes(content[:1000])
    assert job.run_build(rebuild=True) == {0: ALL_STAGES, 1: ALL_STAGES}


def test_a_concurrent_job_on_the_same_directory_is_rejected(job):
    with lock_directory(job.maps), pytest.raises(UserError, match="another job"):
        job.run_build()


def test_duets_layout_with_stray_files_and_windows_json_gives_identical_maps(job, finished, tmp_path):
    data_directory = tmp_path / "mes données"
    graph_directory = shutil.copytree(job.data / "connectivity", data_directory / "R2R" / "connectivity")
    scan_directory = shutil.copytree(job.scan, data_directory / "Matterport3D" / "v1_unzip_scans" / "house0")
    graph_path = graph_directory / "house0_connectivity.json"
    graph_path.write_text(json.dumps(read_json(graph_path), indent=1), "utf-8-sig", newline="\r\n")
    for stray_path in (
        graph_path.with_name(f"._{graph_path.name}"),
        scan_directory / "Thumbs.db",
        scan_directory / layouts.list_raw_colour_names("orphan")[0],
    ):
        stray_path.write_bytes(b"\0")
    job.data = data_directory
    job.maps = data_directory / "cartes à part"
    assert job.run_build() == {0: ALL_STAGES, 1: ALL_STAGES}
    assert_same_maps(job.maps, finished.maps)


def test_adding_objects_later_reruns_no_other_stage(job, houses):
    with Shard(job.shard) as shard:
        expected_means_m = shard.read_array("gaussians", "means_m")
        expected_features = shard.read_array("tokens", "view_features")
    shutil.copytree(houses.data / "annotations", job.data / "annotations")
    shutil.rmtree(job.scan / "undistorted_depth_images")
    assert job.run_build() == {0: "objects", 1: "objects"}
    shutil.rmtree(job.data / "annotations")
    assert job.run_build() == {}
    with Shard(job.shard) as shard:
        np.testing.assert_array_equal(shard.read_array("gaussians", "means_m"), expected_means_m)
        np.testing.assert_array_equal(shard.read_array("tokens", "view_features"), expected_features)
        assert {0, 1} <= set(shard.objects(job.viewpoints[0]).ids)


def test_a_corrupt_depth_frame_fails_one_viewpoint_until_it_is_skipped(job, gsvln):
    job.shard.unlink()
    depth_path = job.get_depth_path(0)
    depth_path.write_bytes(depth_path.read_bytes()[:200])
    with pytest.raises(UserError, match=r"incomplete.*house0"):
        job.run_build()
    assert not job.shard.exists()
    assert job.run_build(skip_corrupt_depth=True) == {0: ALL_STAGES}
    with Shard(job.shard) as shard:
        skipped_names = [note["skipped"] for note in shard.read_notes("gaussians")]
    assert skipped_names == [[str(depth_path.relative_to(job.scan))], []]
    assert read_info(gsvln, job.maps)["skipped_depth_frames"] == 1


def test_the_command_builds_on_ray_reports_a_missing_file_and_resumes(job, finished):
    def run_command(*python_flags):
        arguments = ["-m", "gsvln", "maps", "--data", job.data, "--out", job.maps, *LIGHT_MAP_FLAGS]
        return subprocess.run([sys.executable, *python_flags, *arguments], capture_output=True, text=True, check=False)

    shutil.rmtree(job.maps)
    depth_path = job.get_depth_path(1)
    backup_path = depth_path.rename(job.data / "backup")
    failed_run = run_command()
    assert failed_run.returncode == 1
    assert f"{depth_path.name} is missing" in failed_run.stderr
    assert "Traceback" not in failed_run.stderr
    assert not job.shard.exists()

    backup_path.rename(depth_path)
    assert job.run_build() == {1: ALL_STAGES}
    with Shard(job.shard) as actual, Shard(finished.shard) as expected:
        np.testing.assert_allclose(
            actual.read_array("tokens", "view_clip"), expected.read_array("tokens", "view_clip"), atol=0.01
        )

    repeated_run = run_command("-X", "importtime")
    imported_modules = {line.rpartition("|")[2].strip() for line in repeated_run.stderr.splitlines()}
    assert repeated_run.returncode == 0
    assert "h5py" in imported_modules
    assert not imported_modules & {"torch", "ray"}


def test_info_and_query_read_the_shard(finished, gsvln):
    info = read_info(gsvln, finished.maps)
    assert info["scans"] == 1
    assert info["viewpoints"] == 2
    assert info["bytes"] == finished.shard.stat().st_size
    matches = json.loads(gsvln("query", finished.maps, "a wall", "--viewpoint", finished.viewpoints[1], "--json")[1])
    assert {match["viewpoint"] for match in matches} == {finished.viewpoints[1]}
    confidences = [match["confidence"] for match in matches]
    assert confidences == sorted(confidences, reverse=True)
    position_m = DataDirectory(finished.data).graph("house0").positions_m[1]
    located_match = next(match for match in matches if match["range_m"])
    assert np.linalg.norm(located_match["position"] - position_m) == pytest.approx(located_match["range_m"])


def test_scans_are_selected_by_id_or_split(houses):
    assert select_scans(houses, "all") == ["house0", "house1"]
    assert select_scans(houses, "house1, house0,house1") == ["house1", "house0"]
    assert select_scans(houses, "val_unseen") == ["house1"]
    with pytest.raises(UserError, match="Did you mean house1"):
        select_scans(houses, "hous1")


def test_without_data_the_command_says_what_to_download(gsvln, tmp_path):
    status, output, messages = gsvln("maps", "--data", tmp_path / "data", "--out", tmp_path / "maps")
    assert status == 1
    assert not output
    assert "Matterport3D" in messages
    assert "make demo" in messages
    assert not list(tmp_path.iterdir())


def test_an_invalid_setting_is_rejected_before_any_work(gsvln):
    status, output, messages = gsvln("maps", "--fit.face-size=100")
    assert status == 1
    assert not output
    assert messages == "gsvln: --fit.face-size must be a multiple of 16, up to 1024, got 100.\n"


def test_a_graph_with_reordered_viewpoints_leaves_the_shard_valid(job):
    graph_path = DataDirectory(job.data).get_graph_path("house0")
    nodes = [node | {"unobstructed": node["unobstructed"][::-1]} for node in read_json(graph_path)[::-1]]
    write_json(graph_path, nodes)
    expected_bytes = job.shard.read_bytes()
    assert job.run_build() == {}
    assert job.shard.read_bytes() == expected_bytes


def test_a_graph_without_rotations_is_rejected(job, gsvln):
    graph_path = DataDirectory(job.data).get_graph_path("house0")
    translation_mask = np.tile([0, 0, 0, 1], 4)
    nodes = [node | {"pose": (node["pose"] * translation_mask).tolist()} for node in read_json(graph_path)]
    write_json(graph_path, nodes)
    with pytest.raises(UserError, match="rotation"):
        job.run_build(rebuild=True)
    assert "rotation" in gsvln("doctor", "--data", job.data, "--no-forecast", *LIGHT_MAP_FLAGS)[1]
