"""Training of the speaker by teacher forcing, and sampling of instructions from it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn
from tqdm import trange

from gsvln.navigator.batches import select_rows
from gsvln.navigator.config import SpeakerConfig, TrainConfig
from gsvln.navigator.data.episodes import Episode
from gsvln.navigator.data.feature_store import FeatureStore
from gsvln.navigator.data.mirroring import can_mirror, mirror_word
from gsvln.navigator.data.sampler import EpisodeSampler
from gsvln.navigator.environment.graph import BatchedNavGraph
from gsvln.navigator.speaker.model import INITIAL_DECODER_STATE, EncodedPaths, Speaker
from gsvln.navigator.speaker.paths import PathBatch
from gsvln.navigator.training.optimizer import MuonAdamW, compute_lr_multiplier
from gsvln.shared.devices import enable_mixed_precision

END_TOKEN = "<end>"  # also the decoder's first input
UNKNOWN_TOKEN = "<unknown>"
SPECIAL_TOKENS = (".", END_TOKEN, UNKNOWN_TOKEN)  # the last entries of the vocabulary
MAX_WORD_COUNT = 80
IGNORE_INDEX = -100
MIRROR_PROBABILITY = 0.5
MAX_GRADIENT_NORM = 1.0
MIN_ACTIVE_FRACTION = 0.7  # Dropping finished rows copies the evidence, so it is delayed until this fraction remains.


@dataclass(frozen=True)
class SpeakerTrainer:
    """A speaker with its vocabulary and the scans in which it is trained and generates instructions."""

    speaker: Speaker
    vocabulary: list[str]  # the words, followed by SPECIAL_TOKENS
    graph: BatchedNavGraph
    store: FeatureStore
    config: SpeakerConfig

    def train(self, episodes: Sequence[Episode]) -> None:
        """Train the speaker for `config.steps` steps on `episodes`, whose instructions must be text."""
        config = self.config
        rng = np.random.default_rng(config.seed)
        sampler = EpisodeSampler(episodes, config.seed)
        optimizer = MuonAdamW(self.speaker, TrainConfig(rate=config.rate, weight_decay=config.weight_decay))
        self.speaker.train()
        progress_bar = trange(config.steps, desc="training the speaker", mininterval=1)
        for step in progress_bar:
            batch = sampler.sample_batch(step, config.batch)
            is_mirrored = [
                rng.random() < MIRROR_PROBABILITY and can_mirror(str(episode.instruction)) for episode in batch
            ]
            loss = self.compute_loss(batch, is_mirrored)
            loss.backward()
            nn.utils.clip_grad_norm_(self.speaker.parameters(), MAX_GRADIENT_NORM, foreach=True)
            optimizer.step(compute_lr_multiplier(step / config.steps))
            progress_bar.set_postfix(loss=f"{loss.item():.2f}", refresh=False)

    def compute_loss(self, episodes: Sequence[Episode], is_mirrored: Sequence[bool]) -> Float[Tensor, ""]:
        """Return the cross-entropy per word of `episodes`, flipped horizontally where `is_mirrored` is true."""
        device = self.graph.device
        sequences = [
            self.encode_instruction(str(episode.instruction), mirrored)
            for episode, mirrored in zip(episodes, is_mirrored, strict=True)
        ]
        ids = nn.utils.rnn.pad_sequence(sequences, batch_first=True, padding_value=IGNORE_INDEX).to(device)
        with enable_mixed_precision(device):
            paths = self._encode_paths(episodes, torch.tensor(is_mirrored, device=device))
            logits, _ = self.speaker(paths, ids[:, :-1].clamp(min=0))  # [path word vocabulary]
        return F.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten(), ignore_index=IGNORE_INDEX)

    @torch.no_grad()
    def generate_instructions(self, episodes: Sequence[Episode]) -> list[str]:
        """Sample an instruction for the path of each of `episodes`, at `config.temperature`."""
        self.speaker.eval()
        device = self.graph.device
        end_id = self._token_ids[END_TOKEN]
        ids = torch.full((len(episodes), 1 + MAX_WORD_COUNT), end_id, device=device)
        rows = torch.arange(len(episodes), device=device)  # the rows of `ids` that are still in the batch
        state = INITIAL_DECODER_STATE
        with enable_mixed_precision(device):
            paths = self._encode_paths(episodes, torch.zeros_like(rows).bool())
            for position in range(MAX_WORD_COUNT):
                logits, state = self.speaker(paths, ids[rows, position, None], state)
                # UNKNOWN_TOKEN is never sampled, and the first token must be a word.
                masked_count = len(SPECIAL_TOKENS) if position == 0 else 1
                logits[..., -masked_count:] = -torch.inf
                probabilities = (logits[:, 0] / self.config.temperature).softmax(1)
                ids[rows, 1 + position] = probabilities.multinomial(1)[:, 0]
                active_indices = (ids[rows, 1 : 2 + position] != end_id).all(1).nonzero()[:, 0]
                if len(active_indices) == 0:
                    break
                if len(active_indices) < MIN_ACTIVE_FRACTION * len(rows):
                    paths, state, rows = select_rows((paths, state, rows), active_indices)
        return [self._decode_instruction(row[1:]) for row in ids.tolist()]

    def encode_instruction(self, text: str, mirrored: bool) -> Int[Tensor, " word"]:
        """Return the token ids of `text` between two end tokens, with left and right swapped if `mirrored`."""
        words = re.findall(r"[a-z]+|\.", text.lower())[:MAX_WORD_COUNT]
        if mirrored:
            words = [mirror_word(word) for word in words]
        unknown_id = self._token_ids[UNKNOWN_TOKEN]
        return torch.tensor([self._token_ids.get(token, unknown_id) for token in [END_TOKEN, *words, END_TOKEN]])

    def _decode_instruction(self, ids: Sequence[int]) -> str:
        text = " ".join(self.vocabulary[token_id] for token_id in ids)
        return text.partition(f" {END_TOKEN}")[0].replace(" .", ".")

    def _encode_paths(self, episodes: Sequence[Episode], is_mirrored: Bool[Tensor, " path"]) -> EncodedPaths:
        config = self.speaker.config
        ones = torch.ones(len(episodes), config.width, device=is_mirrored.device)
        feature_mask = F.dropout(ones, config.feature_dropout, self.speaker.training)
        paths = PathBatch.from_episodes(episodes, self.graph, self.store, is_mirrored, feature_mask)
        return self.speaker.encode_paths(paths)

    @cached_property
    def _token_ids(self) -> dict[str, int]:
        return {token: token_id for token_id, token in enumerate(self.vocabulary)}
