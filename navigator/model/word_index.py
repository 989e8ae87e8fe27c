"""Instruction words embedded by the maps' own vision-language encoder, for matching against visual features.

Word-to-object matching is zero-shot, so it need not be learned from a few thousand instructions.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor, nn

from gsvln.navigator.data.feature_store import FeatureStore, RecordType
from gsvln.navigator.model.observation import Observation
from gsvln.navigator.model.pca import RecordPcas, sample_vectors
from gsvln.navigator.model.text import InstructionTokenizer

MAX_WORD_COUNT = 4096  # R2R's training split has 2,548 distinct words, and REVERIE's 3,017.
UNKNOWN_WORD = MAX_WORD_COUNT  # The index of out-of-vocabulary words. Its vector is zero, so it matches nothing.
TOKEN_RADIX = 2**24  # Exceeds every token id, so `first * TOKEN_RADIX + second` is a unique key for two tokens.


@dataclass(frozen=True)
class WordVectors:
    """Text embeddings of the most frequent instruction words."""

    words: list[str]  # in descending frequency
    vectors: Float[Tensor, "word feature_dim"]
    incompatible_fields: Collection[str] = ()  # feature fields that come from a different encoder


def list_frequent_words(instructions: Iterable[str]) -> list[str]:
    """List up to `MAX_WORD_COUNT` lowercase words of `instructions`, in descending frequency."""
    counts = Counter(word for text in instructions for word in re.findall("[a-z]+", text.lower()))
    return [word for word, _ in counts.most_common(MAX_WORD_COUNT)]


class WordIndex(nn.Module):
    """Maps token ids to word indices. A multi-token word is keyed by its first two tokens, and aligned to the first."""

    keys: Int[Tensor, " entry"]  # sorted
    rows: Int[Tensor, " entry"]  # the word index of each key

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("keys", torch.full((MAX_WORD_COUNT + 1,), TOKEN_RADIX**2))
        self.register_buffer("rows", torch.full((MAX_WORD_COUNT + 1,), UNKNOWN_WORD))

    def set_words(self, words: Sequence[str], tokenizer: InstructionTokenizer) -> None:
        """Index `words` by their token ids under `tokenizer`."""
        # The appended 0 is the second token of a single-token word.
        token_ids = [[*tokenizer.tokenizer.encode(word, add_special_tokens=False).ids, 0] for word in words]
        keys = torch.tensor([first * TOKEN_RADIX + second for first, second, *_ in token_ids])
        sorted_keys, word_indices = keys.sort(stable=True)
        self.keys[: len(words)] = sorted_keys
        self.rows[: len(words)] = word_indices

    def forward(self, token_ids: Int[Tensor, "episode word"]) -> Int[Tensor, "episode word"]:
        """Return the index of the word that starts at each of `token_ids`, or `UNKNOWN_WORD`."""
        next_ids = F.pad(token_ids[:, 1:], (0, 1))
        keys = torch.stack([token_ids * TOKEN_RADIX + next_ids, token_ids * TOKEN_RADIX])  # [2 episode word]
        entries = torch.searchsorted(self.keys, keys)
        bigram_indices, unigram_indices = self.rows[entries].where(self.keys[entries] == keys, UNKNOWN_WORD)
        return unigram_indices.where(bigram_indices == UNKNOWN_WORD, bigram_indices)


class WordMatcher(nn.Module):
    """Zero-shot similarity between words and the feature vectors in one field of a record.

    Args:
        component_count: The feature dimension after PCA.
        record_type: The record that holds the features.
        field: The name of the feature field in that record.
        gain: The cosine, after calibration, between the median item and its best-matching word.
    """

    vectors: Float[Tensor, "word component"]

    def __init__(self, component_count: int, record_type: RecordType, field: str, gain: float = 1.0) -> None:
        super().__init__()
        self.record_type = record_type
        self.field = field
        self.gain = gain
        self.register_buffer("vectors", torch.zeros(MAX_WORD_COUNT + 1, component_count))

    def calibrate_vectors(
        self, word_vectors: Float[Tensor, "word feature_dim"], pcas: RecordPcas, sample: FeatureStore
    ) -> None:
        """Project `word_vectors` with the field's PCA in `pcas`, and scale them on the unreduced `sample`."""
        pca = pcas.get_pca(self.record_type, self.field)
        # Words are centred on their own mean because of the modality gap between text and image embeddings.
        centred = word_vectors - word_vectors.mean(0)
        words = F.normalize(centred @ pca.basis[:, : word_vectors.shape[1]].T)  # [word component]
        features = getattr(sample.records[self.record_type], self.field).flatten(0, -2)
        items = F.normalize(pca(sample_vectors(features).float()))  # [item component]
        median_cosine = (items @ words.T).amax(1).median()
        self.vectors[: len(words)] = words * self.gain / median_cosine if median_cosine > 0 else 0

    def forward(self, obs: Observation, word_indices: Int[Tensor, "#row word"]) -> Float[Tensor, "row item word"]:
        """Return the similarity in [0, 1] between each item of `obs` and each of `word_indices`."""
        items = F.normalize(getattr(obs.features[self.record_type], self.field).float(), dim=-1)
        cosines = items @ F.embedding(word_indices, self.vectors).mT
        # The fourth power suppresses the weak similarity that most words have to most items.
        return cosines.clamp_(0, 1).square_().square_()


def calibrate_model(model: nn.Module, pcas: RecordPcas, sample: FeatureStore, word_vectors: WordVectors | None) -> None:
    """Fit the buffers that gradient descent does not train: the PCAs, then every `WordMatcher`.

    Args:
        model: A policy or a speaker.
        pcas: The PCAs of `model`.
        sample: Unreduced tokens of some training scans.
        word_vectors: Text embeddings from the maps' encoder, or None to fit the PCAs only.
    """
    pcas.fit_sample(sample)
    if word_vectors is None:
        return
    for module in model.modules():
        if isinstance(module, WordMatcher) and module.field not in word_vectors.incompatible_fields:
            module.calibrate_vectors(word_vectors.vectors, pcas, sample)
