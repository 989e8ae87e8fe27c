"""Zero-shot scoring of image features against text.

A text's vector is its prompt's embedding minus the mean embedding of the default labels. It is partly whitened, since
the directions along which those labels vary most describe the kind of room more than the object, and then normalized.
A score is the dot product of that vector and a feature.
"""

import logging
import re
from collections.abc import Sequence
from functools import cached_property, lru_cache
from importlib import metadata
from itertools import batched
from typing import Any, Self

import numpy as np
import torch
from jaxtyping import Float
from tqdm import tqdm

from gsvln.preprocess.config import ENCODERS, ClipConfig
from gsvln.preprocess.models import PretrainedModel
from gsvln.preprocess.query.labels import load_default_labels
from gsvln.preprocess.semantics.interfaces import Encoder
from gsvln.shared.cache import load_or_compute
from gsvln.shared.devices import CPU
from gsvln.shared.errors import UserError
from gsvln.shared.geometry import normalize_vectors
from gsvln.shared.records import Tokens
from gsvln.shared.store import Shard
from gsvln.shared.weights import CHECKSUMS, PINNED_NAMES, hash_metadata_files

log = logging.getLogger(__name__)

CACHE_VERSION = 1  # Increment when a code change alters the text vectors.
ENCODER_LIBRARIES = ("open-clip-torch", "transformers")
PROMPT_TEMPLATE = "a photo of a {}."
LEADING_ARTICLE = re.compile(r"^(an?|the)\s+", re.IGNORECASE)
TEXT_BATCH_SIZE = 32
FEATURE_BATCH_SIZE = 4096  # Bounds the memory of the (feature, label) score matrix.
WHITENED_COMPONENT_COUNT = 30
WHITENING_EXPONENT = 0.5  # 1 would give those components equal variance.
STD_SAMPLE_SIZE = 2000

Features = Float[np.ndarray, "instance feature_dim"]


class TextScorer:
    """Scores image features against texts. The encoder is loaded only when a text vector is not cached."""

    def __init__(self, encoder: PretrainedModel, device: torch.device = CPU) -> None:
        self._model = encoder
        self._device = device
        # A search scores the same text against several scans.
        self._embed_query_prompt = lru_cache(1)(lambda text: self._embed_prompts([text], PROMPT_TEMPLATE))

    @classmethod
    def from_shard(cls, shard: Shard, clip: str | None = None, device: torch.device = CPU) -> Self:
        """Create the scorer for the encoder that built `shard`. Scores from any other encoder would be noise.

        Args:
            shard: An open shard. The scorer stays usable after it is closed.
            clip: Name or path of that encoder, if it is not where the shard recorded it.
            device: The device on which texts are embedded.

        Raises:
            UserError: If the shard records no encoder, or the encoder is unavailable or has different weights.
        """
        return cls(_resolve_encoder(shard, clip), device)

    def score_text(self, text: str, features: Features) -> Float[np.ndarray, " instance"]:
        """Return the score of `text` for every row of `features`."""
        # PyTorch converts float16 much faster than NumPy.
        return (torch.from_numpy(features).float() @ torch.from_numpy(self.embed_query(text))).numpy()

    def classify_features(
        self, features: Features, labels: Sequence[str] | None = None
    ) -> tuple[list[str], Float[np.ndarray, " instance"]]:
        """Return the best of `labels`, by default those of `labels.txt`, and its score, for every row of `features`."""
        if labels is None:
            labels = load_default_labels()
        label_vectors = self._to_text_vectors(self.embed_labels(labels))  # (label, feature_dim)
        best_labels = []
        score_batches = []
        for batch in np.array_split(features, len(features) // FEATURE_BATCH_SIZE + 1):
            label_scores = batch.astype(np.float32) @ label_vectors.T  # (batch, label)
            best_labels += [labels[index] for index in label_scores.argmax(1)]
            score_batches.append(label_scores.max(1))
        return best_labels, np.concatenate(score_batches)

    def estimate_score_std(self, features: Features) -> float:
        """Return the mean standard deviation of a feature's scores over the default labels: the encoder's scale."""
        sample = features[:: len(features) // STD_SAMPLE_SIZE + 1]
        return max(float(self.score_default_labels(sample).std(1).sum()) / max(len(sample), 1), 1e-6)

    def score_default_labels(self, features: Features) -> Float[np.ndarray, "instance label"]:
        """Return the score of every default label for every row of `features`."""
        return features.astype(np.float32) @ self._to_text_vectors(self._default_label_embeddings).T

    def embed_query(self, text: str) -> Float[np.ndarray, " feature_dim"]:
        """Return the unit vector whose dot product with a feature is the score of `text`."""
        if not isinstance(text, str) or not text.strip():
            raise UserError(f"the query text must be a non-empty string, got {text!r}.")
        return self._to_text_vectors(self._embed_query_prompt(text))[0]

    def embed_labels(
        self, labels: Sequence[str], template: str = PROMPT_TEMPLATE
    ) -> Float[np.ndarray, "label feature_dim"]:
        """Return the uncentered embeddings of `labels` in the prompt `template`, cached on disk."""

        def compute_embeddings() -> dict[str, np.ndarray]:
            log.info("Embedding %d labels. The result is cached for this encoder.", len(labels))
            return {"vectors": self._embed_prompts(labels, template)}

        return load_or_compute("names", [self.cache_key, template, labels], compute_embeddings)["vectors"]

    @cached_property
    def cache_key(self) -> dict[str, Any]:
        """Everything other than the texts and the prompt that determines their vectors."""
        key = {
            "version": CACHE_VERSION,
            "weights": self._model.identity,
            "kind": self._model.config.kind,
            "device": self._device.type,  # Rounding differs between devices.
            "libraries": [metadata.version(name) for name in ENCODER_LIBRARIES],
        }
        if self._model.config.model not in CHECKSUMS:  # A pinned model's other files are pinned too.
            key["files"] = hash_metadata_files(self._model.weights)
        return key

    def _to_text_vectors(
        self, embeddings: Float[np.ndarray, "text feature_dim"]
    ) -> Float[np.ndarray, "text feature_dim"]:
        """Center and whiten `embeddings`. The component common to all labels would make a room match every text."""
        centered = embeddings - self._default_label_embeddings.mean(0)
        components, scales = self._whitening
        return normalize_vectors(centered + (centered @ components.T * (scales - 1)) @ components)

    @cached_property
    def _whitening(self) -> tuple[Float[np.ndarray, "component feature_dim"], Float[np.ndarray, " component"]]:
        """The leading principal components of the default labels' embeddings, and the factor on every one."""
        embeddings = self._default_label_embeddings
        _, singular_values, components = np.linalg.svd(embeddings - embeddings.mean(0), full_matrices=False)
        count = min(WHITENED_COMPONENT_COUNT, len(singular_values) // 2)
        return components[:count], (
            singular_values[count] / singular_values[:count].clip(min=1e-12)
        ) ** WHITENING_EXPONENT

    def _embed_prompts(self, texts: Sequence[str], template: str) -> Float[np.ndarray, "text feature_dim"]:
        prompts = (template.format(LEADING_ARTICLE.sub("", text.strip())) for text in tqdm(texts, unit="text", delay=5))
        embeddings = [self._encoder.embed_texts(list(batch)) for batch in batched(prompts, TEXT_BATCH_SIZE)]
        return torch.cat(embeddings).numpy(force=True)

    @cached_property
    def _default_label_embeddings(self) -> Float[np.ndarray, "label feature_dim"]:
        return self.embed_labels(load_default_labels())

    @cached_property
    def _encoder(self) -> Encoder:
        return self._model.load(self._device)


def _resolve_encoder(shard: Shard, requested_name: str | None) -> PretrainedModel:
    """Return the encoder that built `shard`, verified by the hash of its weights."""
    settings = shard.read_settings(Tokens.tier).get("clip", {})
    expected_sha256 = settings.get("model")
    if not expected_sha256:
        raise UserError(f"{shard.path} names no encoder, so no text can be matched to it. Use `gsvln maps`.")
    encoder_type = settings.get("kind", ClipConfig.kind)
    if encoder_type not in ENCODERS:
        raise UserError(
            f"{shard.path} was built with clip.kind {encoder_type}, expected one of {', '.join(ENCODERS)}. "
            "Use the gsvln that built it."
        )
    trusted_name = requested_name or PINNED_NAMES.get(expected_sha256)
    name = trusted_name or shard.as_given.get("clip.model")
    if name:
        model = PretrainedModel(ClipConfig(name, kind=encoder_type))
        # A model that only the shard names is never downloaded.
        if (trusted_name or model.is_available_locally()) and model.identity["clip.model"] == expected_sha256:
            return model
    raise UserError(
        f"{shard.path} was built with the weights of SHA-256 {expected_sha256}. Name that model with --clip."
    )
