"""CLIP text embeddings, which the caption and buildings benchmarks use as proxy features."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import batched, groupby
from typing import Self

import numpy as np
from jaxtyping import Float
from tqdm import tqdm

from gsvln.preprocess.semantics.encoders.clip import load_clip_encoder
from gsvln.shared import weights
from gsvln.shared.devices import enable_mixed_precision, select_device

BATCH_SIZE = 128
LABEL_TEMPLATE = "a photo of a {}"


@dataclass(frozen=True)
class TextEmbeddings:
    """A lookup table of CLIP B/32 text embeddings."""

    features_by_text: dict[str, Float[np.ndarray, " feature_dim"]]

    @classmethod
    def from_texts(cls, captions: Iterable[str] = (), labels: Iterable[str] = ()) -> Self:
        """Embed the distinct `captions` verbatim, and the distinct object `labels` in `LABEL_TEMPLATE`."""
        texts = sorted({*captions, *map(LABEL_TEMPLATE.format, labels)})
        clip = load_clip_encoder(weights.find_weights(weights.CLIP_B32, weights.CLIP_FILES), select_device())
        token_counts = {text: len(clip.get_tokenizer().encode(text)) for text in texts}
        texts.sort(key=token_counts.__getitem__)
        features_by_text: dict[str, np.ndarray] = {}
        with (
            tqdm(desc="captions", total=len(texts), unit="text", mininterval=5) as progress_bar,
            enable_mixed_precision(clip.device),
        ):
            for _, equal_length_texts in groupby(texts, token_counts.__getitem__):  # so that no batch is padded
                for batch in batched(equal_length_texts, BATCH_SIZE):
                    features = clip.embed_texts(list(batch)).numpy(force=True)
                    features_by_text.update(zip(batch, features, strict=True))
                    progress_bar.update(len(batch))
        return cls(features_by_text)

    def lookup_captions(self, captions: Sequence[str]) -> Float[np.ndarray, "caption feature_dim"]:
        """Stack the embeddings of `captions`, which may be empty."""
        feature_dim = len(next(iter(self.features_by_text.values())))
        return np.array([self.features_by_text[caption] for caption in captions]).reshape(len(captions), feature_dim)

    def lookup_labels(self, labels: Iterable[str]) -> Float[np.ndarray, "label feature_dim"]:
        """Stack the embeddings of the object `labels`, which may be empty."""
        return self.lookup_captions([LABEL_TEMPLATE.format(label) for label in labels])
