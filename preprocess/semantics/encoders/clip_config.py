"""Reading an open_clip model's configuration, and deciding which encoder class supports it."""

from dataclasses import asdict
from typing import Any

from gsvln.shared.errors import UserError
from gsvln.shared.files import read_json
from gsvln.shared.weights import CLIP_FILES, TOKENIZER_FILES, Weights, find_files

# `ClipEncoder` supports any value of these options. It supports every other tower option only at its default.
COMMON_TOWER_OPTIONS = {"layers", "width", "mlp_ratio", "ls_init_value", "act_kwargs", "norm_kwargs", "output_tokens"}
VISION_OPTIONS = {
    "head_width",
    "patch_size",
    "image_size",
    "patch_dropout",
    "no_ln_pre",
    "pos_embed_type",
    "final_ln_after_pool",
}
TEXT_OPTIONS = {"heads", "context_length"}
TOWER_OPTIONS = {
    "vision_cfg": COMMON_TOWER_OPTIONS | VISION_OPTIONS,
    "text_cfg": COMMON_TOWER_OPTIONS | TEXT_OPTIONS,
}
MODEL_OPTIONS = {
    "embed_dim",
    "quick_gelu",
    "init_logit_scale",
    "init_logit_bias",
    "nonscalar_logit_scale",
    "output_dict",
}
AVERAGE_POOL_TYPES = ("avg", "avg_all")  # supported in the vision tower, in addition to the class token

OPENAI_VISION_OPTIONS = {"ls_init_value": None, "pool_type": "tok"}


def read_clip_config(weights: Weights) -> dict[str, Any]:
    """Read the open_clip configuration file in the directory of `weights`.

    Raises:
        UserError: If the file does not configure both a vision tower and a text tower.
    """
    path = weights.path.with_name(CLIP_FILES[1])
    config = read_json(path)
    model_config = config.get("model_cfg") if isinstance(config, dict) else None
    for tower in TOWER_OPTIONS:
        if not isinstance(model_config, dict) or not isinstance(model_config.get(tower), dict):
            raise UserError(
                f"{path} is not an open_clip configuration: model_cfg.{tower} is missing. Download the model again."
            )
    return config


def fetch_tokenizer(weights: Weights, download: bool = True) -> None:
    """Ensure that the model's Hugging Face tokenizer, if it has one, is on disk. Building maps does not need it.

    Args:
        weights: The model's checkpoint.
        download: Whether to download missing files. If false, a missing file raises `UserError`.
    """
    if read_clip_config(weights)["model_cfg"]["text_cfg"].get("hf_tokenizer_name"):
        find_files(weights.name, TOKENIZER_FILES, download)


def is_standard_clip(config: dict[str, Any]) -> bool:
    """Return whether `ClipEncoder` computes the same embeddings as open_clip for the model that `config` describes."""
    from open_clip import CLIPTextCfg, CLIPVisionCfg  # slow to import, and planning a map build does not need it

    model_config = config["model_cfg"]
    tower_defaults = {"vision_cfg": asdict(CLIPVisionCfg()), "text_cfg": asdict(CLIPTextCfg())}
    for tower, defaults in tower_defaults.items():
        for option, value in model_config[tower].items():
            is_average_pooling = tower == "vision_cfg" and option == "pool_type" and value in AVERAGE_POOL_TYPES
            if not (option in TOWER_OPTIONS[tower] or value == defaults.get(option) or is_average_pooling):
                return False
    return model_config.keys() <= TOWER_OPTIONS.keys() | MODEL_OPTIONS


def is_siglip(config: dict[str, Any]) -> bool:
    """Return whether `SiglipEncoder` supports the model that `config` describes."""
    vision_config = config["model_cfg"]["vision_cfg"]
    text_config = config["model_cfg"]["text_cfg"]
    has_attention_pooling = vision_config.get("timm_pool") == "map" and vision_config.get("timm_proj") == "none"
    # The loader restores only what the files contain, so it cannot supply default statistics or a causal mask.
    has_normalization = {"mean", "std"} <= config.get("preprocess_cfg", {}).keys()
    is_bidirectional = text_config.get("no_causal_mask", False)
    return (
        has_attention_pooling
        and has_normalization
        and is_bidirectional
        and "_siglip_" in vision_config.get("timm_model_name", "")
    )


def get_vision_variants(config: dict[str, Any]) -> dict[str, Any]:
    """Return the LayerScale and pooling options in which the vision tower of `config` differs from OpenAI's CLIP.

    Shards record these beside the hash of the weights.
    """
    vision_config = config["model_cfg"]["vision_cfg"]
    return {
        option: vision_config[option]
        for option, default in OPENAI_VISION_OPTIONS.items()
        if vision_config.get(option, default) != default
    }
