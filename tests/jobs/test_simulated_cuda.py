"""The CUDA path on the simulated GPU. `run_on_gpu` calls a function in the one process that has that device."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import redirect_stderr
from dataclasses import replace
from io import StringIO
from threading import current_thread
from unittest.mock import patch

import numpy as np
import pytest
import torch
from PIL import Image

from gsvln.jobs.cli import main
from gsvln.navigator.config import PRESETS
from gsvln.navigator.environment.graph import BatchedNavGraph
from gsvln.navigator.evaluation.inference import predict_trajectories
from gsvln.navigator.runs.checkpoints import read_state
from gsvln.navigator.training.objectives import TrainingBatch
from gsvln.preprocess import builder
from gsvln.preprocess.cache_plan.tasks import MapBuildSpec
from gsvln.preprocess.job import build_maps
from gsvln.preprocess.worker import MapWorker
from gsvln.shared.devices import FLOAT32_ENV_VAR
from gsvln.shared.errors import UserError
from gsvln.shared.files import read_json
from gsvln.shared.gpu_memory import gpu_memory
from gsvln.shared.store import Shard
from tests.helpers.fakes import LIGHT_CONFIG, TINY_TRAIN_FLAGS, copy_first_viewpoints
from tests.helpers.random_trainer import make_random_trainer
from tests.helpers.simulated_cuda import machine
from tests.helpers.simulated_cuda.device import CUDA, GPU
from tests.helpers.synthetic import make_box_room

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="there is a real GPU")
AMPLE_BYTES = 80 << 30
MASKED_CONFIG = replace(LIGHT_CONFIG, clip=replace(LIGHT_CONFIG.clip, instances="masked", crop_size=64))
BASE_CONFIG = replace(PRESETS["base"], train=replace(PRESETS["base"].train, pretrain_batch=4, finetune_batch=2))


@pytest.fixture(scope="module")
def run_on_gpu():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), machine.install_simulated_gpu) as executor:
        yield lambda function, *arguments: executor.submit(call_after_reset, function, *arguments).result()


def call_after_reset(function, *arguments):
    GPU.reset()
    gpu_memory.halvings = 0
    machine.CUDNN_SETTINGS.clear()
    return function(*arguments)


def run_command(*arguments):
    with redirect_stderr(StringIO()) as messages:
        return main([str(argument) for argument in arguments]), messages.getvalue(), machine.CUDNN_SETTINGS


def run_maps_job(data, maps):
    """Return the threads that grouped or pooled, the thread that launches kernels, and cuDNN's settings."""
    worker = MapWorker(MapBuildSpec.from_config(MASKED_CONFIG), "cuda", 2)
    cpu_threads = set()

    def record_thread(function):
        def call_function(*arguments):
            cpu_threads.add(current_thread().name)
            return function(*arguments)

        return call_function

    def execute_tasks(tasks, _):
        with ThreadPoolExecutor(2, "call") as executor:
            return [result for batch in executor.map(worker.run_tasks, (tasks[:2], tasks[2:])) for result in batch]

    patches = {name: record_thread(getattr(builder, name)) for name in ("group_by_object", "pool")}
    with patch.multiple(builder, **patches):
        build_maps(data, data.scan_ids, worker.spec, maps, execute_tasks)
    gpu_thread = worker.compute_executor.submit(lambda: current_thread().name).result()
    return cpu_threads, gpu_thread, machine.CUDNN_SETTINGS


def test_gpu_maps_match_cpu_maps_and_the_gpu_thread_does_no_grouping(run_on_gpu, houses, tmp_path):
    data = copy_first_viewpoints(houses, tmp_path / "data", 3)
    data = replace(data, annotations_dir=houses.data / "annotations")
    for path in data.scans.glob("house0/*/house002*_d?_?.png"):
        Image.new("I;16", (320, 256)).save(path)
    cpu_threads, gpu_thread, cudnn_settings = run_on_gpu(run_maps_job, data, tmp_path / "gpu")
    assert cpu_threads
    assert gpu_thread not in cpu_threads
    assert cudnn_settings == {("attention", False)}
    worker = MapWorker(MapBuildSpec.from_config(MASKED_CONFIG), "cpu", 2)
    build_maps(data, data.scan_ids, worker.spec, tmp_path / "cpu", lambda tasks, _: worker.run_tasks(tasks))
    with Shard(tmp_path / "gpu/house0.h5") as actual, Shard(tmp_path / "cpu/house0.h5") as expected:
        assert np.diff(actual.read_array("gaussians", "offsets")).tolist() == [1500, 1500, 0]
        for array in (("tokens", "view_clip"), ("objects", "features")):
            assert (actual.read_array(*array).astype(float) * expected.read_array(*array)).sum(-1).min() > 0.98
        expected_psnr = expected.read_notes("tokens")[0]["psnr"]
        assert actual.read_notes("tokens")[0]["psnr"] == pytest.approx(expected_psnr, abs=1)


def build_maps_with_limited_memory():
    map_builder = MapWorker(MapBuildSpec.from_config(LIGHT_CONFIG), "cuda", 1).builder
    panorama = make_box_room(128)[0]
    assert map_builder.models.segmenter  # The first access loads each model.
    assert map_builder.models.encoder
    model_bytes = GPU.used

    def build_map(free_bytes, reported_free=None):
        GPU.reset(model_bytes + free_bytes, reported_free)
        view = map_builder.build_maps([panorama])[0].tokens.view_clip[0]
        return {"peak": GPU.peak - model_bytes, "halvings": gpu_memory.halvings, "view": view}

    ample = build_map(AMPLE_BYTES)
    limited = build_map(ample["peak"] // 2)
    overreported = build_map(ample["peak"] // 2, AMPLE_BYTES)
    with pytest.raises(UserError, match="even at batch size 1"):
        build_map(1000)
    return ample, limited, overreported


def test_batch_sizes_follow_free_memory_and_shrink_after_an_oom_error(run_on_gpu):
    ample, limited, overreported = run_on_gpu(build_maps_with_limited_memory)
    assert ample["halvings"] == 0
    assert limited["halvings"] == 0
    assert overreported["halvings"] > 0
    assert min(ample["view"] @ result["view"] for result in (limited, overreported)) > 0.99


@pytest.mark.parametrize("task", ["r2r", "reverie"])
def test_gpu_training_resumes_and_predicts_as_the_cpu_does(run_on_gpu, houses, noise_maps, gsvln, tmp_path, task):
    train = ["train", "--data", houses.data, "--maps", noise_maps, "--run", tmp_path, "--task", task, *TINY_TRAIN_FLAGS]
    train += ["--model.layers=1", "--model.memory-layers=1", "--model.level-layers=1", "--train.validations=1"]
    status, messages, _ = run_on_gpu(run_command, *train, "--budget.steps=2")
    assert status == 0, messages
    assert "Training on simulated GPU in bfloat16" in messages
    status, messages, _ = run_on_gpu(run_command, *train, "--budget.steps=3")
    assert status == 0, messages
    assert "Resuming" in messages
    assert not read_state(tmp_path / "last.safetensors")["pretraining"]
    status, messages, cudnn_settings = run_on_gpu(run_command, "eval", "--run", tmp_path)
    assert status == 0, messages
    assert "Evaluating on simulated GPU in float32" in messages
    assert cudnn_settings == {("lstm", False)}
    gpu_predictions = read_json(tmp_path / "val_unseen.json")
    assert "CPU thread(s) in float32" in gsvln("eval", "--run", tmp_path)[2]
    assert read_json(tmp_path / "val_unseen.json") == gpu_predictions


def test_the_speaker_runs_on_the_gpu(run_on_gpu, houses, noise_maps, tmp_path):
    speak = ["speak", "--data", houses.data, "--maps", noise_maps, "--task=reverie", "--out", tmp_path / "spoken.jsonl"]
    status, messages, _ = run_on_gpu(run_command, *speak, "--steps=1", "--batch=4", "--count=3")
    assert status == 0, messages
    assert "simulated GPU" in messages


def compute_gradients(device):
    """Return the pretraining and fine-tuning gradients, without noise and with teacher actions only."""
    model = replace(
        BASE_CONFIG.model, text_layers=1, width=64, feature_noise=0, geometry_noise=0, dropout=0, feature_dropout=0
    )
    config = replace(BASE_CONFIG, model=model, train=replace(BASE_CONFIG.train, expert_share=1))
    gradients = []
    with patch.dict("os.environ", {FLOAT32_ENV_VAR: "1"}):
        trainer = make_random_trainer(config, device)
        episodes = trainer.train_sampler.sample_batch(0, 6)
        rng = np.random.default_rng(0)
        for is_pretraining in (True, False):
            trainer.state.pretraining = is_pretraining
            batch = TrainingBatch.from_episodes(episodes, trainer.navigator.tokenizer, config.train, rng)
            trainer.accumulate_gradients(batch)
            parameters = [parameter for parameter in trainer.modules.parameters() if parameter.grad is not None]
            gradients.append(torch.cat([parameter.grad.cpu().flatten() for parameter in parameters]).numpy())
    return gradients


def test_padded_gpu_batches_give_the_gradients_of_packed_cpu_batches(run_on_gpu):
    gpu_gradients = run_on_gpu(compute_gradients, CUDA)
    cpu_gradients = run_on_gpu(compute_gradients, torch.device("cpu"))
    for padded, packed in zip(gpu_gradients, cpu_gradients, strict=True):
        assert np.linalg.norm(padded - packed) < 1e-3 * np.linalg.norm(packed)


def count_step_operations():
    trainer = make_random_trainer(BASE_CONFIG, CUDA)
    trainer.train_step()
    counts = []
    for is_pretraining in (True, False):
        trainer.state.pretraining = is_pretraining
        counts.append(machine.trace_train_step(trainer))
    return counts


def test_a_base_step_stays_within_its_kernel_and_synchronization_budget(run_on_gpu):
    pretraining, dagger = run_on_gpu(count_step_operations)
    assert pretraining["kernels"] < 3250 + 120 * pretraining["decisions"]
    assert dagger["kernels"] < 3800 + 950 * dagger["decisions"]
    assert all(counts["waits"] <= 8 + 2 * counts["decisions"] for counts in (pretraining, dagger))


def train_with_limited_memory():
    trainer = make_random_trainer(replace(PRESETS["small"], model=replace(PRESETS["small"].model, width=32)), CUDA)
    trainer.train_step()
    GPU.reset()
    trainer.train_step()
    GPU.reset((GPU.used + GPU.peak) // 2)
    trainer.train_step()
    halvings = gpu_memory.halvings
    trajectories = list(predict_trajectories(trainer.navigator, trainer.validation_episodes[:300]))
    return halvings, len(trajectories), trainer.state.step


def test_training_uses_micro_batches_when_a_batch_does_not_fit(run_on_gpu):
    halvings, trajectory_count, step = run_on_gpu(train_with_limited_memory)
    assert halvings > 0
    assert trajectory_count == 300
    assert step == 3


def train_with_a_tensor_on_the_cpu():
    trainer = make_random_trainer(PRESETS["small"], CUDA)
    get_candidates = BatchedNavGraph.get_candidates

    def get_mixed_device_candidates(graph, nodes):
        candidates = get_candidates(graph, nodes)
        return replace(candidates, offsets_m=candidates.offsets_m.cpu())

    with patch.object(BatchedNavGraph, "get_candidates", get_mixed_device_candidates):
        trainer.train_step()


def test_the_simulated_gpu_detects_an_injected_device_mismatch(run_on_gpu):
    pattern = r"navigator\.environment\.topological_map:\d+: expected all tensors to be on the same device"
    with pytest.raises(RuntimeError, match=pattern):
        run_on_gpu(train_with_a_tensor_on_the_cpu)
