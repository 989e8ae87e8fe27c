"""Trains a speaker on the train split, and writes synthetic episodes for new paths in the same scans."""

import json
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import batched, islice
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from gsvln.navigator.config import SpeakerConfig
from gsvln.navigator.data.episodes import Episode, has_ground_truth
from gsvln.navigator.data.feature_store import load_feature_store, read_feature_dim
from gsvln.navigator.data.shards import has_map, has_text_encoder, sample_tokens, validate_shards_exist
from gsvln.navigator.environment.graph import BatchedNavGraph
from gsvln.navigator.environment.tasks import Task, load_split
from gsvln.navigator.model.word_index import WordVectors, calibrate_model, list_frequent_words
from gsvln.navigator.runs.leakage import list_unseen_scans, validate_no_unseen_scans
from gsvln.navigator.runs.overlap import normalize_text
from gsvln.navigator.runs.val_seen import ValSeenFilter
from gsvln.navigator.speaker.model import Speaker
from gsvln.navigator.speaker.paths import sample_episodes
from gsvln.navigator.speaker.trainer import SPECIAL_TOKENS, SpeakerTrainer
from gsvln.shared.data import DataDirectory
from gsvln.shared.devices import describe_device, select_device
from gsvln.shared.errors import UserError
from gsvln.shared.files import write_new_file
from gsvln.shared.object_coverage import validate_object_features

log = logging.getLogger(__name__)

GENERATION_BATCH_SIZES = {"cpu": 128, "cuda": 512}
SOURCE = "the train split"


@dataclass(frozen=True)
class SpeakerJob:
    """The inputs of one run of the speaker."""

    data: DataDirectory
    maps: Path
    task: Task
    config: SpeakerConfig
    embed_words: Callable[[list[str], Path, str], WordVectors]
    """Takes the words, `maps` and a scan. It is injected because the navigator cannot import the text encoder."""

    def write_episodes(self, path: Path) -> None:
        """Train the speaker, and write `config.count` synthetic episodes to the new JSON Lines file `path`."""
        train_episodes, excluded_episodes = self._load_episodes()
        trainer = self._build_trainer(train_episodes)
        device = trainer.graph.device
        log.info("Training the speaker on %s.", describe_device(device))
        trainer.train(train_episodes)

        count = self.config.count
        episodes = sample_episodes(train_episodes, excluded_episodes, trainer.graph, trainer.store, self.config.seed)
        with write_new_file(path) as temporary_path, temporary_path.open("w") as file:
            progress_bar = tqdm(islice(episodes, count), "generating", count, unit="instruction", mininterval=1)
            for batch in batched(progress_bar, GENERATION_BATCH_SIZES[device.type]):
                for episode, instruction in zip(batch, trainer.generate_instructions(batch), strict=True):
                    print(json.dumps(self._build_record(episode, instruction)), file=file)

    def _load_episodes(self) -> tuple[list[Episode], list[Episode]]:
        """Return the train split, validated against leakage and the maps, and the val_seen episodes to exclude."""
        episodes = load_split(self.data, self.task, "train")
        if not has_ground_truth(episodes):
            raise UserError(f"the speaker is trained on ground-truth paths, but {SOURCE} has none.")
        if not all(isinstance(episode.instruction, str) for episode in episodes):
            raise UserError(f"the speaker is trained on the text of instructions, but {SOURCE} has token ids.")
        scans = {episode.scan for episode in episodes}
        validate_no_unseen_scans(scans, SOURCE, list_unseen_scans(self.data, []), "Remove those scans from it.")
        val_seen = ValSeenFilter(self.data, scans, _normalize_instruction)
        val_seen.validate_disjoint(episodes, SOURCE)
        validate_shards_exist(self.maps, episodes, SOURCE)
        if self.task.has_objects:
            validate_object_features(self.maps, self.data, sorted(scans))
        if not has_map(self.maps, episodes[0].scan):
            raise UserError(
                f"the speaker needs the tokens of a Gaussian map, but {self.maps} has only imported views. "
                "Name other shards with `gsvln speak --maps`."
            )
        return episodes, [episode for _, episode in val_seen.episodes]

    def _build_trainer(self, episodes: Sequence[Episode]) -> SpeakerTrainer:
        """Initialize and calibrate a speaker with the vocabulary of `episodes`, and load their scans' features."""
        device = select_device()
        scans = sorted({episode.scan for episode in episodes})
        words = list_frequent_words(str(episode.instruction) for episode in episodes)[: self.config.words]
        word_vectors = None
        if has_text_encoder(self.maps, scans[0]):
            word_vectors = self.embed_words(words, self.maps, scans[0])
        else:
            log.warning("These maps name no text encoder, so the speaker's word-to-object matching is disabled.")

        torch.manual_seed(self.config.seed)
        vocabulary = [*words, *SPECIAL_TOKENS]
        feature_dim = read_feature_dim(self.maps, scans[0], self.task.has_objects)
        speaker = Speaker(self.config.MODEL, self.task, len(vocabulary), feature_dim)
        sample = sample_tokens(self.data, self.maps, episodes, speaker.record_types)
        calibrate_model(speaker, speaker.pca, sample, word_vectors)
        del sample  # Frees the unreduced features before those of all scans are loaded.
        speaker.to(device)
        graphs = [self.data.graph(scan) for scan in scans]
        store = load_feature_store(self.maps, graphs, speaker.record_types, device, speaker.pca)
        return SpeakerTrainer(speaker, vocabulary, BatchedNavGraph(graphs, device), store, self.config)

    def _build_record(self, episode: Episode, instruction: str) -> dict[str, Any]:
        viewpoints = self.data.graph(episode.scan).viewpoints
        record: dict[str, Any] = {
            "instr_id": episode.id,
            "scan": episode.scan,
            "path": [viewpoints[node] for node in episode.path],
            "heading": episode.heading,
            "instruction": instruction,
        }
        if episode.target is not None:
            record["objId"] = episode.target
        return record


def _normalize_instruction(episode: Episode) -> bytes:
    """Return the normalized text, or b"" for token ids, which the speaker has no tokenizer to decode."""
    return normalize_text(episode.instruction) if isinstance(episode.instruction, str) else b""
