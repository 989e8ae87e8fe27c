"""Word vectors for calibrating a navigator or a speaker, whose package must not import the image encoder."""

from pathlib import Path

import torch

from gsvln.navigator.data.shards import list_foreign_fields
from gsvln.navigator.model.word_index import WordVectors
from gsvln.preprocess.query.text_scorer import TextScorer
from gsvln.shared.devices import select_device
from gsvln.shared.store.directory import open_shard

WORD_PROMPT_TEMPLATE = "a photo of a {}"


def embed_words(words: list[str], maps: Path, scan: str, clip: str | None) -> WordVectors:
    """Embed a vocabulary with the text encoder of the maps.

    Args:
        words: The words to embed.
        maps: Directory of the shards.
        scan: Any scan in `maps`. Its shard identifies the encoder.
        clip: Name or path of the encoder, if it is not where the shard recorded it.
    """
    with open_shard(maps, scan) as shard:
        scorer = TextScorer.from_shard(shard, clip, select_device())
    vectors = scorer.embed_labels(words, WORD_PROMPT_TEMPLATE)
    return WordVectors(words, torch.from_numpy(vectors), list_foreign_fields(maps, scan))
