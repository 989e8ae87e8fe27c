"""Tests of the learning-rate schedule, and of the learning rates that the optimizer applies."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from gsvln.navigator.config import TrainConfig
from gsvln.navigator.training.optimizer import MuonAdamW, compute_lr_multiplier

CONFIG = TrainConfig(rate=0.1, text_rate=0.01, weight_decay=0)


@pytest.mark.parametrize(
    ("progress", "expected_multiplier"),
    [(0, 1 / 30), (0.001, 1 / 30), (0.015, 0.5), (0.03, 1), (0.3, 1), (0.6, 1), (0.8, 0.5), (0.9, 0.25), (1, 0)],
)
def test_learning_rate_warms_up_then_stays_constant_then_decays(progress, expected_multiplier):
    assert compute_lr_multiplier(progress) == pytest.approx(expected_multiplier)


@given(st.floats(0, 1, exclude_max=True))
def test_learning_rate_is_positive_and_at_most_the_peak_until_the_end(progress):
    assert compute_lr_multiplier(progress) > 0
    assert compute_lr_multiplier(progress) <= 1


def compute_first_updates(lr_multiplier):
    """Step a zero-initialized model once on unit gradients, and return its parameters by name."""
    text_encoder = nn.ModuleDict({"bert": nn.Linear(32, 32)})
    model = nn.ModuleDict({"policy": nn.ModuleDict({"text": text_encoder, "head": nn.Linear(32, 32)})})
    for parameter in model.parameters():
        nn.init.zeros_(parameter)
        parameter.grad = torch.ones_like(parameter)
    MuonAdamW(model, CONFIG).step(lr_multiplier)
    return model.state_dict()


@pytest.mark.parametrize(
    ("name", "peak_lr"), [("policy.head.bias", CONFIG.rate), ("policy.text.bert.weight", CONFIG.text_rate)]
)
def test_adamw_applies_the_multiplier_to_the_peak_learning_rate_of_each_group(name, peak_lr):
    update = compute_first_updates(0.5)[name]
    # AdamW's first update has the magnitude of the learning rate.
    torch.testing.assert_close(update, torch.full_like(update, -0.5 * peak_lr))


def test_muon_update_is_proportional_to_the_multiplier():
    peak_update = compute_first_updates(1)["policy.head.weight"]
    assert peak_update.max() < 0
    torch.testing.assert_close(compute_first_updates(0.25)["policy.head.weight"], 0.25 * peak_update)
