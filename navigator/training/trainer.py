"""The training loop: pretraining, then fine-tuning, with validation and checkpoints that resume exactly."""

import logging
import math
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from statistics import fmean

import numpy as np
import torch
from torch import nn
from tqdm import tqdm

from gsvln.navigator.agent import Navigator
from gsvln.navigator.config import NavigatorConfig
from gsvln.navigator.data.episodes import Episode
from gsvln.navigator.data.sampler import EpisodeSampler
from gsvln.navigator.evaluation.inference import predict_trajectories
from gsvln.navigator.evaluation.metrics import Scorer
from gsvln.navigator.model.policy import Policy
from gsvln.navigator.plugins import list_import_paths
from gsvln.navigator.runs.checkpoints import (
    OPTIMIZER_PREFIX,
    load_weights,
    read_state,
    read_training_checkpoint,
    write_checkpoint,
)
from gsvln.navigator.runs.directory import RunDirectory
from gsvln.navigator.training.distributed import DistributedContext
from gsvln.navigator.training.losses import CustomLosses
from gsvln.navigator.training.metrics_logger import MetricsLogger
from gsvln.navigator.training.objectives import (
    Losses,
    MlmHead,
    TrainingBatch,
    compute_finetuning_losses,
    compute_pretraining_losses,
)
from gsvln.navigator.training.optimizer import MuonAdamW, compute_lr_multiplier
from gsvln.shared.devices import enable_mixed_precision
from gsvln.shared.errors import UserError
from gsvln.shared.gpu_memory import gpu_memory

log = logging.getLogger(__name__)

MAX_GRADIENT_NORM = 5.0
CHECKPOINT_INTERVAL_SECONDS = 120
LOG_INTERVAL_STEPS = 20
PROGRESS_BAR_FORMAT = "{l_bar}{bar}| [{elapsed}<{remaining}{postfix}]"


@dataclass
class State:
    """The progress of training, which checkpoints store under these names."""

    clip: int  # the feature dimension of the maps
    step: int = 0
    seconds: float = 0.0  # of training, without validation
    pretraining: bool = True  # Once False, it stays False even if the budget is extended.
    score: float | None = None  # the validation score of the current weights, if they were validated


class Trainer:
    """Trains the policy of `navigator` with imitation learning, and writes the checkpoints of `run`.

    Args:
        run: The directory of the checkpoints and the TensorBoard logs.
        navigator: The policy, with the scans of all episodes.
        config: The settings and the budget.
        train_episodes: The training split.
        augment_episodes: Synthetic episodes, if any.
        validation_episodes: val_unseen, from which a fixed subset selects the best checkpoint.
        scorer: The metrics of the task.
        distributed: The rank of this process.
    """

    def __init__(
        self,
        run: RunDirectory,
        navigator: Navigator,
        config: NavigatorConfig,
        train_episodes: Sequence[Episode],
        augment_episodes: Sequence[Episode],
        validation_episodes: Sequence[Episode],
        scorer: Scorer,
        distributed: DistributedContext,
    ) -> None:
        train_config = config.train
        min_batch_size = min(train_config.pretrain_batch, train_config.finetune_batch)
        if min_batch_size < distributed.world_size:
            raise UserError(
                "--train.pretrain-batch and --train.finetune-batch must be at least the number of workers, "
                f"{distributed.world_size}, got {min_batch_size}. Raise them, or use fewer workers."
            )
        self.run = run
        self.navigator = navigator
        self.config = config
        self.scorer = scorer
        self.distributed = distributed
        self.train_sampler = EpisodeSampler(train_episodes, train_config.seed)
        self.augment_sampler = EpisodeSampler(augment_episodes, train_config.seed)
        self.augment_fraction = train_config.augment_share if augment_episodes else 0.0
        shuffled_indices = np.random.default_rng(0).permutation(len(validation_episodes))
        self.validation_episodes = [
            validation_episodes[index] for index in shuffled_indices[: train_config.validation_episodes]
        ]

        policy = navigator.policy
        self.mlm_head = MlmHead(policy) if isinstance(policy, Policy) else None
        self.custom_losses = CustomLosses(train_config.losses, config.model)
        modules = {"policy": policy, "mlm_head": self.mlm_head, "losses": self.custom_losses}  # checkpoint prefixes
        self.modules = nn.ModuleDict({name: module for name, module in modules.items() if module is not None})
        self.modules.to(navigator.graph.device)
        self.optimizer = MuonAdamW(self.modules, train_config)
        self.state = State(policy.feature_dim)

    @property
    def progress(self) -> float:
        """Return the fraction of the budget that is spent."""
        return self.config.budget.compute_progress(self.state.step, self.state.seconds)

    def train(self) -> None:
        """Resume from the last checkpoint, if any, and train until the budget is spent."""
        best_score = self._resume_training()
        if self.progress >= 1:
            if best_score == -math.inf:
                log.warning("The best checkpoint is missing, so the last checkpoint replaces it.")
                self._save_checkpoint("best")
            return
        state = self.state
        is_main = self.distributed.is_main
        validation_count = self.config.train.validations
        last_save_time = time.monotonic()
        recent_losses: list[dict[str, float]] = []
        with (
            MetricsLogger(self.run.path / "curves", state.step, is_main) as metrics_logger,
            tqdm(
                total=1.0, initial=self.progress, bar_format=PROGRESS_BAR_FORMAT, mininterval=1, disable=not is_main
            ) as progress_bar,
        ):
            while self.progress < 1:
                previous_progress = self.progress
                recent_losses.append(self.train_step())
                progress_bar.set_description("pretraining" if state.pretraining else "fine-tuning", refresh=False)
                progress_bar.set_postfix(step=state.step, loss=f"{recent_losses[-1]['action']:.2f}", refresh=False)
                progress_bar.update(self.progress - progress_bar.n)
                if state.step % LOG_INTERVAL_STEPS == 0:
                    metrics_logger.log_scalars("loss", _average_losses(recent_losses), state.step)
                    recent_losses.clear()
                if int(self.progress * validation_count) > int(previous_progress * validation_count):
                    state.score = self._run_validation(metrics_logger)
                    if state.score > best_score:
                        best_score = state.score
                        self._save_checkpoint("best")
                if state.score is not None or time.monotonic() - last_save_time > CHECKPOINT_INTERVAL_SECONDS:
                    self._save_checkpoint("last")
                    last_save_time = time.monotonic()

    def train_step(self) -> dict[str, float]:
        """Take one optimizer step, and return this rank's estimate of the losses."""
        start_time = time.perf_counter()
        state = self.state
        train_config = self.config.train
        state.pretraining = state.pretraining and self.progress < train_config.pretrain_share
        rng = np.random.default_rng([train_config.seed, state.step])  # Every rank draws the same global batch.
        torch.manual_seed(int(rng.integers(2**62)) + self.distributed.rank)

        self.modules.train()
        batch_size = train_config.pretrain_batch if state.pretraining else 2 * train_config.finetune_batch
        episodes = self._sample_episodes(batch_size)
        batch = TrainingBatch.from_episodes(episodes, self.navigator.tokenizer, train_config, rng)
        losses = gpu_memory.retry_on_oom(lambda: self.accumulate_gradients(batch))
        self.distributed.sum_gradients(list(self.modules.parameters()))
        gradient_norm = nn.utils.clip_grad_norm_(self.modules.parameters(), MAX_GRADIENT_NORM, foreach=True)
        if not gradient_norm.isfinite():
            raise UserError(
                f"training diverged at step {state.step}. Start another run with a lower `gsvln train --train.rate`."
            )
        phase_multiplier = 1 if state.pretraining else train_config.finetune_rate_factor
        self.optimizer.step(compute_lr_multiplier(self.progress) * phase_multiplier)

        # All ranks use the clock of rank 0, so that a time budget ends at the same step on all of them.
        step_seconds = self.distributed.gather_objects(time.perf_counter() - start_time)
        state.step += 1
        state.seconds += step_seconds[0]
        state.score = None
        return losses

    def accumulate_gradients(self, batch: TrainingBatch) -> dict[str, float]:
        """Accumulate the gradients of this rank's rows of the global `batch`, and return its estimate of the losses."""
        device = self.navigator.graph.device
        self.modules.zero_grad()  # An attempt that ran out of memory may have left gradients.
        rows = self.distributed.get_local_rows(batch.episode_count)
        is_cpu = device.type == "cpu"
        micro_batch_size = self.config.train.cpu_pass if is_cpu else gpu_memory.select_batch_size(len(rows))
        loss_estimates: dict[str, float] = defaultdict(float)
        for start in range(0, len(rows), micro_batch_size):
            micro_batch = batch.slice_rows(rows[start : start + micro_batch_size], device)
            with enable_mixed_precision(device):
                losses = self._compute_losses(micro_batch)
            torch.stack(list(losses.values())).sum().backward()
            for name, loss in losses.items():
                loss_estimates[name] += loss.item() * batch.episode_count / len(rows)
        return loss_estimates

    def _compute_losses(self, micro_batch: TrainingBatch) -> Losses:
        if self.state.pretraining:
            return compute_pretraining_losses(self.navigator, self.mlm_head, micro_batch, self.custom_losses)
        return compute_finetuning_losses(self.navigator, micro_batch, self.config.train, self.custom_losses)

    def _sample_episodes(self, batch_size: int) -> list[Episode]:
        """Sample this step's batch. Evenly spaced steps, `augment_fraction` of all, use the synthetic episodes."""
        step = self.state.step
        augment_step_count = int(step * self.augment_fraction)
        if int((step + 1) * self.augment_fraction) > augment_step_count:
            return self.augment_sampler.sample_batch(augment_step_count, batch_size)
        return self.train_sampler.sample_batch(step - augment_step_count, batch_size)

    def _run_validation(self, metrics_logger: MetricsLogger) -> float:
        """Evaluate on the validation subset, log its metrics, and return the one that selects checkpoints."""
        local_episodes = [
            self.validation_episodes[index] for index in self.distributed.get_local_rows(len(self.validation_episodes))
        ]
        rank_trajectories = self.distributed.gather_objects(list(predict_trajectories(self.navigator, local_episodes)))
        episode_metrics = self.scorer.score_episodes([trajectory for part in rank_trajectories for trajectory in part])
        metrics = {name: float(values.mean()) for name, values in episode_metrics.items()}
        metrics_logger.log_scalars("val_unseen", metrics, self.state.step)
        metric_name = self.navigator.policy.task.best_by
        score = metrics[metric_name]
        log.info("step %d: val_unseen SR %.1f, %s %.1f", self.state.step, metrics["sr"], metric_name.upper(), score)
        return score

    def _save_checkpoint(self, name: str) -> None:
        """Write the checkpoint `name`: "best", or "last", which also has the optimizer state."""
        if not self.distributed.is_main:
            return
        # Copied, because safetensors rejects tensors that share memory, such as a custom policy's tied weights.
        tensors = {key: tensor.to("cpu", copy=True) for key, tensor in self.modules.state_dict().items()}
        if name == "last":
            tensors |= {OPTIMIZER_PREFIX + key: tensor for key, tensor in self.optimizer.get_state_tensors().items()}
        write_checkpoint(self.run.get_checkpoint_path(name), tensors, asdict(self.state))

    def _resume_training(self) -> float:
        """Load the last checkpoint, if there is one, and return the best validation score so far."""
        last_path = self.run.get_checkpoint_path("last")
        best_path = self.run.get_checkpoint_path("best")
        if self.distributed.gather_objects(last_path.exists())[0]:
            weights, optimizer_state = read_training_checkpoint(last_path, self.config.train)
            load_weights(self.modules, weights, last_path)
            self.optimizer.load_state_tensors(optimizer_state)
            self.state = State(**read_state(last_path))
            log.info("Resuming %s at step %d.", self.run.path, self.state.step)
        elif not list_import_paths(self.config):
            # The first checkpoint fixes the run's settings and its plugins' source. With plugins it is postponed, so
            # that one which fails in its first steps can be corrected and trained in the same directory.
            self._save_checkpoint("last")
        return read_state(best_path)["score"] if best_path.exists() else -math.inf


def _average_losses(step_losses: Sequence[dict[str, float]]) -> dict[str, float]:
    """Average every loss of the latest step over those of `step_losses` that have it."""
    return {name: fmean(losses[name] for losses in step_losses if name in losses) for name in step_losses[-1]}
