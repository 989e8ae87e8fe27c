"""Times training and validation of the `base` preset, with random weights on a generated scan."""

import torch

from benchmarks.gpu_check.machine import validate_device
from benchmarks.timing import Stopwatch, format_markdown_table
from gsvln.navigator.config import PRESETS
from gsvln.navigator.evaluation.inference import predict_trajectories
from gsvln.navigator.training.trainer import Trainer
from tests.helpers.random_trainer import EPISODE_COUNT, make_random_trainer


def time_training(device: torch.device) -> str:
    """Time both training phases and validation on `device`, and return a table with the projected schedule."""
    validate_device(device)
    is_gpu = device.type == "cuda"
    config = PRESETS["base"]
    trainer = make_random_trainer(config, device)
    step_count = 20 if is_gpu else 1
    pretraining_seconds = _time_step(trainer, step_count, is_pretraining=True)
    dagger_seconds = _time_step(trainer, step_count, is_pretraining=False)
    validation_seconds = _time_validation(trainer, EPISODE_COUNT if is_gpu else 64)

    pretraining_fraction = config.train.pretrain_share
    mean_step_seconds = pretraining_fraction * pretraining_seconds + (1 - pretraining_fraction) * dagger_seconds
    schedule_seconds = config.budget.steps * mean_step_seconds + config.train.validations * validation_seconds
    results = {
        "Pretraining step, s": pretraining_seconds,
        "DAgger step, s": dagger_seconds,
        "Validation, s": validation_seconds,
        "Full schedule, projected, h": schedule_seconds / 3600,
    }
    table = format_markdown_table({"`base`, RANDOM WEIGHTS": results})
    return f"{table}\n\nAn untrained agent's trajectories are longer than a trained agent's."


def _time_step(trainer: Trainer, step_count: int, is_pretraining: bool) -> float:
    """Return the mean seconds of `step_count` training steps, after a warm-up."""
    trainer.state.pretraining = is_pretraining
    for _ in range(max(step_count // 4, 1)):
        trainer.train_step()
    stopwatch = Stopwatch()
    with stopwatch.time_stage("training"):
        for _ in range(step_count):
            trainer.train_step()
    return stopwatch.total_seconds / step_count


def _time_validation(trainer: Trainer, max_episode_count: int) -> float:
    """Time inference on up to `max_episode_count` episodes, and return the seconds scaled to all of val_unseen."""
    episodes = trainer.validation_episodes[:max_episode_count]
    [graph] = trainer.navigator.graph.graphs
    stopwatch = Stopwatch()
    with stopwatch.time_stage("validation"):
        for trajectory in predict_trajectories(trainer.navigator, episodes):
            graph.validate_path(trajectory.path)
    return stopwatch.total_seconds * EPISODE_COUNT / len(episodes)
