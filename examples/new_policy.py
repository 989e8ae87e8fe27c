"""Train and evaluate a small DUET-like transformer with gsvln's trainer: python examples/new_policy.py DATA MAPS

To start your own policy, copy this file to your working directory and run
`gsvln train --model.policy new_policy:TransformerPolicy --model.options depth=2`.
"""

import argparse
import json
import math
import shutil
import tempfile
from pathlib import Path

import torch
from torch import Tensor, nn

from gsvln.navigator.extend import (
    HISTORY_DIM,
    POSITION_DIM,
    GaussianNoise,
    NavigationPolicy,
    PolicyInput,
    PolicyOutput,
    TokenSet,
)

BATCH_SIZE = 16


class TransformerPolicy(NavigationPolicy):
    """A local branch over the current viewpoint, and a global branch over the topological map.

    Both cross-attend to the instruction. The recurrent state is the latest embedding of every node.
    """

    def __init__(self, text, config, task, feature_dim):
        super().__init__(text, config, task, feature_dim)
        width = config.width
        self.feature_noise = GaussianNoise(config.feature_noise)  # against overfitting to the training scans
        self.token_embedding = nn.Linear(config.components + POSITION_DIM, width)
        self.type_embedding = nn.Embedding(4, width)  # action, object, view, instance
        self.node_embedding = nn.Linear(POSITION_DIM + HISTORY_DIM, width)
        self.local_branch = self.build_transformer(config.option_values.get("depth", 1))
        self.global_branch = self.build_transformer(1)
        self.node_head = nn.Linear(width, 1)
        self.object_head = nn.Linear(width, 1)

    def build_transformer(self, depth: int) -> nn.ModuleList:
        """Build `depth` layers of self-attention, cross-attention to the instruction, and an MLP."""
        config = self.config
        layer_arguments = (config.width, config.heads, 2 * config.width, config.dropout)
        return nn.ModuleList(nn.TransformerDecoderLayer(*layer_arguments, batch_first=True) for _ in range(depth))

    def run_transformer(self, layers: nn.ModuleList, embeds: Tensor, mask: Tensor, inputs: PolicyInput) -> Tensor:
        """Apply `layers` to `embeds`, where `mask` is False for padding, conditioned on the instruction in `inputs`."""
        text = inputs.instructions
        for layer in layers:
            embeds = layer(embeds, text.words, tgt_key_padding_mask=~mask, memory_key_padding_mask=~text.valid)
        return embeds

    def embed_tokens(self, tokens: TokenSet, type_index: int) -> Tensor:
        """Embed the features and positions of `tokens`, and add the embedding of their type."""
        encodings = torch.cat([self.feature_noise(tokens.features), tokens.positions], -1)
        return self.token_embedding(encodings) + self.type_embedding.weight[type_index]

    def predict_action(self, inputs: PolicyInput, node_embeds: Tensor | None) -> tuple[PolicyOutput, Tensor]:
        """Score STOP and every node of the topological map, and update `node_embeds` with the current viewpoint."""
        # There are objects only in REVERIE, and instances only if --model.levels reads them.
        all_sets = (inputs.actions, inputs.objects, inputs.views, inputs.instances)
        token_sets = {index: tokens for index, tokens in enumerate(all_sets) if tokens is not None}
        embeds = torch.cat([self.embed_tokens(tokens, index) for index, tokens in token_sets.items()], 1)
        masks = [tokens.mask for tokens in token_sets.values()]
        embeds = self.run_transformer(self.local_branch, embeds, torch.cat(masks, 1), inputs)  # [batch token width]
        set_embeds = embeds.split([mask.shape[1] for mask in masks], 1)
        object_logits = self.object_head(set_embeds[1])[..., 0] if inputs.objects else None

        nodes = inputs.nodes
        node_embeds = inputs.update_nodes(node_embeds, set_embeds[0])  # [batch slot width]
        embeds = node_embeds + self.node_embedding(torch.cat([nodes.positions, nodes.history], -1))
        embeds = self.run_transformer(self.global_branch, embeds, nodes.mask, inputs)
        logits = inputs.convert_node_scores(self.node_head(embeds)[..., 0])  # [batch 1+slot]
        return PolicyOutput(logits, object_logits), node_embeds


def main() -> int:
    """Run `gsvln train` and `gsvln eval` with `TransformerPolicy`, and return the exit status."""
    from gsvln.jobs.cli import main as run_gsvln

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("maps")
    parser.add_argument("--episodes", type=int, default=2000, help="the number of training episodes")
    parser.add_argument("--out", type=Path, default="out/new-policy.json", help="the leaderboard file")
    parser.add_argument("--run", type=Path, help="the run directory; by default a temporary one")
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as temporary_directory:
        run = arguments.run or Path(temporary_directory)
        train_flags = [
            f"--data={arguments.data}",
            f"--maps={arguments.maps}",
            f"--run={run}",
            f"--model.policy={Path(__file__).stem}:TransformerPolicy",
            f"--budget.steps={math.ceil(arguments.episodes / BATCH_SIZE)}",
            f"--train.pretrain-batch={BATCH_SIZE}",
            f"--train.finetune-batch={BATCH_SIZE // 2}",  # for teacher forcing, and as many again for DAgger
            "--train.validations=1",
        ]
        if status := run_gsvln(["train", *train_flags]) or run_gsvln(["eval", f"--run={run}"]):
            return status
        arguments.out.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(run / "val_unseen.json", arguments.out)
        result = json.loads((run / "val_unseen.metrics.json").read_text())
    print(f"SR {result['sr']:.1f}")
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
