"""A custom policy that returns only logits: no score terms and no attention."""

import torch
from torch import nn

from gsvln.navigator.extend import NavigationPolicy, PolicyOutput


class LogitPolicy(NavigationPolicy):
    """Scores an action by the dot product of its projected inputs and the instruction's first token."""

    def __init__(self, text, config, task, feature_dim):
        super().__init__(text, config, task, feature_dim)
        self.projection = nn.Linear(config.components + 12, config.width)

    def predict_action(self, inputs, state):
        actions = self.projection(torch.cat([inputs.actions.features, inputs.actions.positions], -1))
        scores = (actions * inputs.instructions.words[:, :1]).mean(-1)
        return PolicyOutput(inputs.convert_action_scores(scores)), state
