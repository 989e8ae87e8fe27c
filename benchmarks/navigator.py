"""`make bench-navigator`: the throughput of `base` and of DUET, on R2R's episodes with tokens of realistic size."""

import multiprocessing
import os
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import tyro

from benchmarks.duet import DUET_BATCH_SIZE, Workloads, build_duet_workloads
from benchmarks.timing import describe_hardware, format_markdown_table
from gsvln.jobs.calibration import embed_words
from gsvln.jobs.paths import PATHS
from gsvln.jobs.process import prepare_process
from gsvln.navigator.config import PRESETS
from gsvln.navigator.data.episodes import Episode
from gsvln.navigator.environment.expert import Expert
from gsvln.navigator.environment.tasks import TASKS, load_split
from gsvln.navigator.evaluation.inference import select_batch_size
from gsvln.navigator.model.text import InstructionTokenizer
from gsvln.navigator.rollout import run_rollout
from gsvln.navigator.runs.directory import RunDirectory
from gsvln.navigator.training.job import TrainingJob
from gsvln.shared.data import DataDirectory
from gsvln.shared.devices import FLOAT32_ENV_VAR, select_device
from tests.helpers.synthetic import write_random_maps

SAMPLED_EPISODE_COUNT = 1024
INFERENCE_EPISODE_COUNT = 512
BASE = "`base`"
BASE_AT_DUET_SETTINGS = "`base` at batch size 8, float32"
DUET = "DUET"
RATIO_HEADERS = {BASE: "Ratio at the defaults", BASE_AT_DUET_SETTINGS: "Ratio at equal settings"}
WORKLOAD_LABELS = {
    "inference": "Inference along the ground-truth path",
    "teacher_forcing": "Teacher forcing",
    "dagger": "DAgger",
}


def main(data: Path, out: Path, duet: Path | None = None, seconds: float = 15) -> None:
    """Measure episodes per second in inference, teacher forcing and DAgger, with random weights.

    Args:
        data: Directory with connectivity/ and annotations/.
        out: Output directory for the random shards.
        duet: A checkout of VLN-DUET to compare with.
        seconds: Minimum duration of a measurement, which runs complete batches.
    """
    data_directory = DataDirectory(data)
    maps_directory = write_random_maps(data_directory, out / "maps")
    run = RunDirectory(out)
    job = TrainingJob(data_directory, maps_directory, "r2r", run, PRESETS["base"], embed_words=embed_words)
    models = [BASE, BASE_AT_DUET_SETTINGS, DUET] if duet else [BASE, BASE_AT_DUET_SETTINGS]
    columns = {}
    for model in models:
        # A new process, so that the peak memory is this model's alone.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
            columns[model] = executor.submit(_measure_model, model, job, duet, seconds).result()
    if duet:
        throughput_labels = [label for label in columns[DUET] if label.endswith("episodes/s")]
        for model, header in RATIO_HEADERS.items():
            columns[header] = {label: columns[model][label] / columns[DUET][label] for label in throughput_labels}
    print(describe_hardware(select_device()), format_markdown_table(columns), sep="\n\n")
    if not duet:
        print("\nDUET was not run. Set DUET= to a checkout of VLN-DUET.")


def _measure_model(model: str, job: TrainingJob, duet_checkout: Path | None, min_seconds: float) -> dict[str, float]:
    """Measure the throughput of every workload of `model`, and this process's peak memory."""
    train_episodes = load_split(job.data, TASKS["r2r"], "train")
    indices = np.random.default_rng(0).permutation(len(train_episodes))[:SAMPLED_EPISODE_COUNT]
    episodes = [train_episodes[index] for index in indices]
    if duet_checkout and model == DUET:
        tokenizer = InstructionTokenizer(job.find_text_weights().path.parent)
        workloads = build_duet_workloads(duet_checkout, job.data, episodes, tokenizer)
    elif model == BASE_AT_DUET_SETTINGS:
        os.environ[FLOAT32_ENV_VAR] = "1"
        train_config = replace(job.config.train, pretrain_batch=DUET_BATCH_SIZE, finetune_batch=DUET_BATCH_SIZE)
        job = replace(job, config=replace(job.config, train=train_config))
        workloads = _build_workloads(job, episodes, DUET_BATCH_SIZE)
    else:
        workloads = _build_workloads(job, episodes, select_batch_size(select_device()))

    results = {}
    for name, run_workload in workloads._asdict().items():
        if (model, name) != (DUET, "dagger"):  # That one takes a minute, and the earlier workloads have warmed it up.
            run_workload()
        episode_count = 0
        elapsed_seconds = 0.0
        start_time = time.perf_counter()
        while elapsed_seconds < min_seconds:
            episode_count += run_workload()
            elapsed_seconds = time.perf_counter() - start_time
        results[f"{WORKLOAD_LABELS[name]}, episodes/s"] = episode_count / elapsed_seconds
    results["Peak memory, GB"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    return results


def _build_workloads(job: TrainingJob, episodes: list[Episode], inference_batch_size: int) -> Workloads:
    prepare_process()
    # At a learning rate of 0 the policy stays random, like DUET's, so both leave the ground-truth path equally often.
    train_config = replace(job.config.train, rate=0)
    job = replace(job, config=replace(job.config, train=train_config))
    trainer = job.build_trainer(job.find_text_weights())
    navigator = trainer.navigator
    sorted_episodes = sorted(episodes[:INFERENCE_EPISODE_COUNT], key=lambda episode: len(episode.instruction))

    @torch.inference_mode()
    def run_inference() -> int:
        """Roll out by instruction length, as evaluation does, but along the ground-truth path, as DUET is timed."""
        navigator.policy.eval()
        for start in range(0, len(sorted_episodes), inference_batch_size):
            batch = sorted_episodes[start : start + inference_batch_size]
            beta = torch.ones(len(batch), device=navigator.graph.device)
            expert = Expert.from_episodes(batch, navigator.graph, follows_path=beta > 0)
            list(run_rollout(navigator, batch, navigator.initialize_state(batch), expert, beta))
        return len(sorted_episodes)

    def run_training_step(is_pretraining: bool) -> int:
        trainer.state.pretraining = is_pretraining
        trainer.train_step()
        return train_config.pretrain_batch if is_pretraining else 2 * train_config.finetune_batch

    return Workloads(run_inference, lambda: run_training_step(True), lambda: run_training_step(False))


if __name__ == "__main__":
    tyro.cli(main, registry=PATHS)
