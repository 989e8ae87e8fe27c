"""Sampling of training batches. A batch depends only on the seed, its index and its size, so resuming is exact."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from jaxtyping import Int

from gsvln.navigator.data.episodes import Episode

BATCHES_PER_POOL = 16  # This many consecutive batches are sorted together by instruction length, to reduce padding.


class EpisodeSampler:
    """An endless sequence of length-bucketed batches of `episodes`, reshuffled from `seed` in each epoch."""

    def __init__(self, episodes: Sequence[Episode], seed: int) -> None:
        self.episodes = episodes
        self.seed = seed
        self._get_epoch_order = lru_cache(maxsize=2)(self._shuffle_epoch)

    def sample_batch(self, batch_index: int, batch_size: int) -> list[Episode]:
        """Return the batch at `batch_index` in the sequence of batches of `batch_size` episodes."""
        pool_index, index_in_pool = divmod(batch_index, BATCHES_PER_POOL)
        pool_size = BATCHES_PER_POOL * batch_size
        sample_indices = np.arange(pool_index * pool_size, (pool_index + 1) * pool_size)
        epochs, positions = np.divmod(sample_indices, len(self.episodes))
        pool = [
            self.episodes[self._get_epoch_order(epoch)[position]]
            for epoch, position in zip(epochs.tolist(), positions, strict=True)
        ]
        pool.sort(key=lambda episode: len(episode.instruction))
        batch_order = np.random.default_rng([self.seed, pool_index, 1]).permutation(BATCHES_PER_POOL)
        start = batch_order[index_in_pool] * batch_size
        return pool[start : start + batch_size]

    def _shuffle_epoch(self, epoch: int) -> Int[np.ndarray, " episode"]:
        return np.random.default_rng([self.seed, epoch]).permutation(len(self.episodes))
