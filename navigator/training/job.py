"""A training job: validate every input, record the run, then train."""

import logging
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import torch

from gsvln.navigator.agent import Navigator
from gsvln.navigator.config import NavigatorConfig
from gsvln.navigator.data.annotations import find_split_file
from gsvln.navigator.data.feature_store import read_feature_dim
from gsvln.navigator.data.shards import sample_tokens
from gsvln.navigator.environment.tasks import TASKS
from gsvln.navigator.evaluation.metrics import Scorer
from gsvln.navigator.model.factory import build_policy, needs_word_vectors
from gsvln.navigator.model.text import InstructionTokenizer
from gsvln.navigator.model.word_index import WordVectors, list_frequent_words
from gsvln.navigator.plugins import list_import_paths
from gsvln.navigator.runs.checkpoints import read_state
from gsvln.navigator.runs.directory import RunDirectory
from gsvln.navigator.runs.fingerprints import hash_episodes
from gsvln.navigator.runs.metadata import RunArguments, RunMetadata, has_checkpoint
from gsvln.navigator.runs.overlap import load_training_index
from gsvln.navigator.runs.recording import read_previous_metadata, record_run, warn_if_code_changed
from gsvln.navigator.training.description import add_lineage, copy_lineage, describe_run, write_training_index
from gsvln.navigator.training.distributed import DistributedContext
from gsvln.navigator.training.inputs import TrainingEpisodes, validate_inputs
from gsvln.navigator.training.losses import resolve_loss
from gsvln.navigator.training.resolution import adapt_model_to_maps, resolve_text_model
from gsvln.navigator.training.trainer import Trainer
from gsvln.shared.data import DataDirectory
from gsvln.shared.devices import describe_device, select_device
from gsvln.shared.errors import UserError
from gsvln.shared.files import lock_directory, validate_file_exists, validate_writable
from gsvln.shared.store.directory import get_shard_path
from gsvln.shared.weights import Weights

log = logging.getLogger(__name__)

WordEmbedder = Callable[[list[str], Path, str, str | None], WordVectors]
"""Embeds words with the text encoder of a shard, given the words, the map directory, a scan and --clip."""


@dataclass(frozen=True)
class TrainingJob:
    """The arguments of `gsvln train`. A job caches what it reads, so Ray workers receive it with its episodes.

    Args:
        data: The directory of the graphs and annotations.
        maps: The directory of the shards.
        task: A key of `TASKS`.
        run: The output directory. A run that has begun there resumes.
        config: The settings, after presets, stored settings, files and flags are merged.
        augment: Files of synthetic instructions.
        start_from: The parent run, whose best checkpoint provides the initial weights.
        clip: The encoder that the maps were built with, if it has moved.
        preset: The name of the preset, for the record.
        explicit_keys: The dotted keys that the user set, such as "model.levels". If the maps cannot support such a
            setting, that is an error, whereas a default is adapted.
        embed_words: Needed by a new policy with `model.match_words`. The navigator imports no image-text encoder.
    """

    data: DataDirectory
    maps: Path
    task: str
    run: RunDirectory
    config: NavigatorConfig
    augment: Sequence[Path] = ()
    start_from: RunDirectory | None = None
    clip: str | None = None
    preset: str | None = None
    explicit_keys: Collection[str] = frozenset()
    embed_words: WordEmbedder | None = None

    def run_training(self, launch: "Callable[[TrainingJob, Weights], None] | None" = None) -> float:
        """Train until the budget is exhausted, and return the best score on val_unseen.

        Args:
            launch: Calls `train_worker` in the training processes. By default this process trains.
        """
        previous = read_previous_metadata(self.run)
        validate_writable(self.run.path)
        self._validate_arguments(previous)
        for import_path in self.config.train.losses:
            resolve_loss(import_path)  # Reject an invalid loss before anything is written.
        log.info("Reading the data in %s and the maps in %s.", self.data, self.maps)
        if not launch:
            select_device()  # Reject an unusable GPU before the slow steps.
        text = self.find_text_weights()
        validate_inputs(self._episodes, self.maps, InstructionTokenizer(text.path.parent), self._parent)
        metadata = self._describe_run(text, previous)
        _ = self._word_vectors  # Embed before anything is written, and so that no worker loads the encoder.
        with lock_directory(self.run.path):
            record_run(self.run, metadata, text.path.parent)
            if self._needs_training_index():
                write_training_index(self.run, self._episodes, self._parent)
            is_finished = self.run.has_exhausted_budget(self.config.budget)
            warn_if_code_changed(self.run, is_finished)
            if not (is_finished and self.run.get_checkpoint_path("best").exists()):
                (launch or TrainingJob.train_worker)(self, text)
            return read_state(self.run.find_checkpoint("best"))["score"]

    def train_worker(self, text: Weights) -> None:
        """Train in this process with the text model `text`. Every process of a distributed job calls this."""
        log.info("Training on %s.", describe_device(select_device()))
        self.build_trainer(text).train()

    def find_text_weights(self) -> Weights:
        """Locate the text model. Its weights file need not exist if a checkpoint provides the weights."""
        is_explicit = "model.text_model" in self.explicit_keys
        return resolve_text_model(self.config.model.text_model, is_explicit, self.run, self.start_from)

    def list_input_files(self) -> list[Path]:
        """List a sample of the files that every worker must be able to read."""
        dataset = TASKS[self.task].dataset
        split_paths = [find_split_file(self.data, dataset, split) for split in ("train", "val_unseen")]
        paths = [*filter(None, split_paths), *self.augment]
        if self.start_from:
            paths.append(self.start_from.find_checkpoint("best"))
        return [*paths, self.data.get_graph_path(self._scans[0]), get_shard_path(self.maps, self._scans[0])]

    def build_trainer(self, text: Weights) -> Trainer:
        """Build the policy with the text model `text`, load the features, and return a trainer for them."""
        task = TASKS[self.task]
        config = self._adapted_config
        episodes = self._episodes
        torch.manual_seed(config.train.seed)
        feature_dim = read_feature_dim(self.maps, self._scans[0], task.has_objects)
        policy = build_policy(config.model, task, feature_dim, text.path.parent, pretrained=text.path.exists())
        tokenizer = InstructionTokenizer(text.path.parent)
        # The features are projected as they load, so the PCA buffers must be final before that.
        if self._is_resuming():
            self.run.load_policy_weights(policy, "last")
        elif self.start_from:
            self.start_from.load_policy_weights(policy, "best")
        else:
            sample = sample_tokens(self.data, self.maps, episodes.train, policy.reads)
            policy.calibrate_buffers(sample, self._word_vectors, tokenizer)
        graphs = [self.data.graph(scan) for scan in self._scans]
        navigator = Navigator.from_maps(policy, tokenizer, graphs, self.maps, select_device())
        return Trainer(
            self.run,
            navigator,
            config,
            episodes.train,
            episodes.augment,
            episodes.val_unseen,
            Scorer(self.data, task),
            DistributedContext.from_process_group(),
        )

    def _is_resuming(self) -> bool:
        return self.run.get_checkpoint_path("last").exists()

    def _validate_arguments(self, previous: RunMetadata | None) -> None:
        """Check the arguments against the recorded ones. No plugin is imported before its trust is checked here."""
        for path in self.augment:
            validate_file_exists(path, "--augment")
        if self._parent:
            self._parent.validate_trust(self._parent.list_model_plugins())
        if not previous:
            return
        self.run.validate_plugins(list_import_paths(previous.config))
        if "preset" in self.explicit_keys and previous.arguments.preset not in (None, self.preset):
            raise UserError(
                f"--preset is {self.preset}, but {self.run.path} began with {previous.arguments.preset}. "
                "Omit --preset to resume, or name another --run."
            )
        if not self.augment and previous.inputs.episodes["augment"] != hash_episodes([]):
            raise UserError(f"{self.run.path} was trained with synthetic instructions. Name the files with --augment.")

    def _describe_run(self, text: Weights, previous: RunMetadata | None) -> RunMetadata:
        config = self._adapted_config
        config = replace(config, model=replace(config.model, text_model=text.sha256))
        augment = tuple(str(path.absolute()) for path in self.augment)
        arguments = RunArguments(self.preset, text.name, self.clip, augment)
        metadata = describe_run(self.run, self.task, config, self._episodes, self.maps, arguments)
        if self._parent:
            return add_lineage(metadata, self._parent)
        if not (previous and previous.inputs.start_from):
            return metadata
        if not self._is_resuming():
            raise UserError(
                f"{self.run.path} has no last.safetensors, so it restarts from the weights of the run that it "
                "started from. Name that run with --start-from."
            )
        return copy_lineage(metadata, previous, self.run.path)

    def _needs_training_index(self) -> bool:
        if not (has_checkpoint(self.run.path) and self.run.training_index_path.exists()):
            return True
        # Only the parent's data can be missing from an index that was written, and only the parent can add it.
        return bool(load_training_index(self.run, self.data).unchecked) and self.start_from is not None

    @cached_property
    def _parent(self) -> RunDirectory | None:
        """The parent run, which may import any plugin that the user has named or has trained this run with."""
        if not self.start_from:
            return None
        trusted = [path for path in self.start_from.list_model_plugins() if self.run.is_trusted(path)]
        return replace(self.start_from, trusted=(*self.start_from.trusted, *trusted))

    @cached_property
    def _episodes(self) -> TrainingEpisodes:
        return TrainingEpisodes.from_files(self.data, TASKS[self.task], self.augment)

    @cached_property
    def _scans(self) -> list[str]:
        return self._episodes.list_scans()

    @cached_property
    def _adapted_config(self) -> NavigatorConfig:
        model = adapt_model_to_maps(self.config.model, self.maps, self._scans[0], self.explicit_keys)
        return replace(self.config, model=model)

    @cached_property
    def _word_vectors(self) -> WordVectors | None:
        """The embeddings of the frequent words, for a new policy. A checkpoint already contains them."""
        if self.start_from or self._is_resuming() or not needs_word_vectors(self._adapted_config.model):
            return None
        if not self.embed_words:
            raise ValueError("model.match_words needs TrainingJob.embed_words, got None.")
        tokenizer = InstructionTokenizer(self.find_text_weights().path.parent)
        words = list_frequent_words(map(tokenizer.decode_instruction, self._episodes.train))
        return self.embed_words(words, self.maps, self._scans[0], self.clip)
