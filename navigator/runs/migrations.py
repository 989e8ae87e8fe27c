"""Migrates tensors of earlier checkpoint formats. The names and constants describe those formats, and never change."""

import re
from collections import defaultdict

from torch import Tensor

from gsvln.navigator.config import TrainConfig

SOFTMAX_INVARIANT_BIASES = re.compile(r"policy\.(.*mlt.*\.score|(memory_mlt|level_mlts\.\w+)\.norm)\.bias")
FROZEN_WEIGHTS = re.compile(r"policy\.(components\..*|text\.bert\.embeddings\.word_embeddings\.weight)")
RENAMED_IN_FORMAT_3 = {
    r"policy\.components\.object_": "policy.pca.objects_",
    r"policy\.components\.": "policy.pca.tokens_",
    r"policy\.place\.": "policy.option_position.",
    r"policy\.way\.": "policy.node_position.",
    r"policy\.recur\.": "policy.progress.visual_cell.",
    r"policy\.absorb\.": "policy.progress.text_cell.",
    r"policy\.locate\.": "policy.progress.query.",
    r"\.glance\.": ".attention.",
    r"\.intend\.": ".film.",
    r"(\.layers\.\d+)\.ask\.": r"\1.cross_query.",
    r"(\.layers\.\d+)\.heard\.": r"\1.cross_out.",
    r"(\.layers\.\d+)\.project\.": r"\1.self_qkv.",
    r"(\.layers\.\d+)\.out\.": r"\1.self_out.",
    r"(\.layers\.\d+)\.think\.": r"\1.ffn.",
    r"guesser\.guess\.": "mlm_head.transform.",
    r"guesser\.": "mlm_head.",
}


def migrate_tensor_name(name: str, version: int) -> str:
    """Return the current name of the weight or optimizer tensor that format `version` stores as `name`."""
    if version < 3:
        for pattern, replacement in RENAMED_IN_FORMAT_3.items():
            name = re.sub(pattern, replacement, name)
    return name


def drop_unused_weights(names: list[str]) -> list[str]:
    """Return format 1's tensor `names` without the weights that cannot change any action."""
    has_global_attention = any(name.startswith("policy.memory_mlt.layers.") for name in names)
    return [
        name
        for name in names
        if not SOFTMAX_INVARIANT_BIASES.fullmatch(name) and (has_global_attention or name != "policy.distance_bias")
    ]


def migrate_optimizer_state(
    optimizer_state: dict[str, Tensor], shapes: dict[str, list[int]], config: TrainConfig
) -> dict[str, Tensor]:
    """Key format 1's optimizer state by parameter name, in place of the parameter's index in its optimizer.

    Args:
        optimizer_state: Tensors keyed `<optimizer>.<index>.<state name>`.
        shapes: The shapes of all weights in the checkpoint, in their stored order.
        config: The run's settings, which determined AdamW's parameter groups.
    """
    muon_names = []
    adam_groups = defaultdict(list)
    for name, shape in shapes.items():
        if FROZEN_WEIGHTS.fullmatch(name):
            continue
        is_pretrained = name.startswith("policy.text.bert.")
        is_matrix = len(shape) == 2
        if is_matrix and not is_pretrained and min(shape) >= 32:
            muon_names.append(name)
        else:
            learning_rate = config.text_rate if is_pretrained else config.rate
            adam_groups[learning_rate, config.weight_decay * is_matrix].append(name)
    parameter_names = {"muon": muon_names, "adam": [name for group in adam_groups.values() for name in group]}
    migrated_state = {}
    for key, tensor in optimizer_state.items():
        optimizer, index, state_name = key.split(".")
        parameter_name = migrate_tensor_name(parameter_names[optimizer][int(index)], 1)
        migrated_state[f"{parameter_name}.{state_name}"] = tensor
    return migrated_state
