"""Tests of the conversion between padded and packed tokens."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from gsvln.navigator.model.packing import Packing, StepIndex, round_up_size

EPISODE_COUNT = 5


@given(st.integers(0, 10**6))
def test_rounding_up_adds_at_most_an_eighth_or_four(size):
    assert round_up_size(size) >= size
    assert round_up_size(size) <= max(size * 1.125, size + 4)


@given(st.integers(0, 1000), st.integers(1, 30), st.integers(1, 9))
def test_packing_preserves_the_row_and_episode_of_each_token(seed, row_count, column_count):
    torch.manual_seed(seed)
    valid = torch.rand(row_count, column_count) < 0.4
    episodes = torch.randint(EPISODE_COUNT, (row_count,))
    packing = Packing(valid, StepIndex(episodes, torch.arange(row_count), EPISODE_COUNT, row_count))
    padded = 1 + torch.rand(row_count, column_count, 2)

    packed = packing.from_rows(padded)
    padded_by_episode = packing.to_episodes(packed)
    episode_labels = torch.arange(EPISODE_COUNT)[:, None].expand_as(padded_by_episode[..., 0])

    assert packing.to_rows(packed)[valid].equal(padded[valid])
    assert packing.from_episodes(padded_by_episode).equal(packed)
    assert packing.from_episodes(episode_labels).equal(packing.each(episodes))
