"""Hyperparameters of the navigator, its training and the speaker, and the named presets.

Field names are stored in run.json and name the flags. A field's docstring is its help text.
"""

import ast
import math
import re
from dataclasses import dataclass
from typing import Any, ClassVar

from gsvln.shared import weights
from gsvln.shared.errors import UserError, validate_finite_fields
from gsvln.shared.records.tokens import LEVELS

SURROUNDINGS = "surroundings"
BUILTIN_LEVELS = (*LEVELS, SURROUNDINGS)
MIN_WIDTH = 32
MAX_SPEAKER_VOCABULARY_SIZE = 4000
IMPORT_PATH_PATTERN = re.compile(r"[^\W\d]\w*(\.[^\W\d]\w*)*:[^\W\d]\w*")


def is_import_path(text: str) -> bool:
    """Return whether `text` has the form `package.module:Name`. Nothing is imported."""
    return IMPORT_PATH_PATTERN.fullmatch(text) is not None


@dataclass(frozen=True)
class ModelConfig:
    """Architecture and input regularization of the policy."""

    text_model: str = weights.MINILM
    """Text encoder: a Hugging Face name or directory of a BERT-like model with BERT's uncased vocabulary."""
    text_layers: int = 0
    """Number of the text encoder's transformer layers to keep. With 0, only its word embeddings are used."""
    width: int = 128
    """Hidden size: even, at least 32, and a multiple of the number of heads."""
    heads: int = 4
    """Number of attention heads."""
    layers: int = 0
    """Cross-modal transformer layers of the local branch (2D views). With 0, only the progress module reads text."""
    memory_layers: int = 0
    """Cross-modal transformer layers of the global branch (topological map)."""
    level_layers: int = 0
    """Cross-modal transformer layers of each map level."""
    levels: tuple[str, ...] = (SURROUNDINGS,)
    """Map levels that the policy reads: scene, view, instance, surroundings, or the import path of a custom level.
    An empty list gives the no-map ablation."""
    match_words: bool = True
    """Zero-shot matching of instruction words to views and surroundings, with the maps' CLIP text encoder."""
    align_words: bool = True
    """Location-aware text attention: bias attention forward from the previous step's position in the instruction."""
    intent_mlp: bool = True
    """Fuse each candidate with the intent vector in an MLP, which gives most of a transformer layer's gain."""
    components: int = 128
    """Number of PCA components kept of each CLIP feature."""
    feature_noise: float = 1.3
    """Standard deviation of the training noise on the unit-variance PCA features. Without it the policy overfits."""
    geometry_noise: float = 0.2
    """Standard deviation of the training noise on distances and angles."""
    dropout: float = 0.1
    """Dropout probability."""
    feature_dropout: float = 0.3
    """Feature dropout: the fraction of feature channels that are zeroed for a whole episode."""
    policy: str | None = None
    """Import path (package.module:Name) of a custom NavigationPolicy. By default the built-in policy."""
    options: tuple[str, ...] = ()
    """Hyperparameters of a custom policy or level, as key=value. Numbers, booleans and lists are parsed."""

    @property
    def scored_levels(self) -> list[str]:
        """Return the levels that have a score head. The surroundings are fused into the 2D views instead."""
        return [name for name in self.levels if name != SURROUNDINGS]

    @property
    def option_values(self) -> dict[str, Any]:
        """Return `options` as a dict. A value is a Python literal, true or false, or else a string."""
        pairs = (option.split("=", 1) for option in self.options)
        return {key: _parse_option_value(text) for key, text in pairs}


@dataclass(frozen=True)
class Budget:
    """Limits on the length of training."""

    steps: int = 4000
    """Total optimizer steps of pretraining and fine-tuning."""
    minutes: float | None = None
    """Limit on training time, excluding validation. The learning-rate schedule ends at the first limit reached."""

    def compute_progress(self, steps: int, seconds: float) -> float:
        """Return the fraction of the budget, in [0, 1], that is spent after `steps` steps and `seconds` seconds."""
        step_fraction = steps / self.steps
        time_fraction = seconds / 60 / (self.minutes or math.inf)
        return min(max(step_fraction, time_fraction), 1)


@dataclass(frozen=True)
class TrainConfig:
    """Optimization, data augmentation and validation."""

    # These fields only bound memory use and do not affect the result, so a run may resume with other values.
    BOUND_MEMORY: ClassVar = ("cpu_pass",)

    seed: int = 0
    """Random seed."""
    pretrain_share: float = 0.4
    """Fraction of the budget spent on pretraining."""
    pretrain_batch: int = 64
    """Batch size of pretraining, in episodes."""
    finetune_batch: int = 32
    """Batch size of fine-tuning, in episodes, for the teacher-forced and for the sampled rollout."""
    cpu_pass: int = 64
    """Maximum micro-batch size on a CPU. Larger batches use gradient accumulation, which bounds memory use."""
    rate: float = 4e-3
    """Peak learning rate."""
    text_rate: float = 2e-4
    """Peak learning rate of the pretrained text encoder."""
    finetune_rate_factor: float = 1.0
    """Multiplier of both learning rates during fine-tuning."""
    weight_decay: float = 0.4
    """Weight decay. It is high because the policy easily overfits the 61 training scans."""
    muon_block_rows: int | None = None
    """Make Muon orthogonalize matrices in blocks of this many rows: slightly worse, and faster only at tiny batches."""
    mirror_share: float = 0.5
    """Probability of a horizontal flip of an episode, with "left" and "right" swapped in its instruction."""
    word_dropout: float = 0.1
    """Fraction of instruction tokens that are masked. Pretraining predicts them (MLM)."""
    teacher_weight: float = 1.0
    """Weight of the teacher-forcing loss in fine-tuning. The sampled rollout's (DAgger) loss has weight 1."""
    expert_share: float = 0.2
    """DAgger beta: the probability of the expert's action in the sampled rollout. At 0, a weak policy rarely reaches
    a goal and learns never to stop."""
    augment_share: float = 0.5
    """Fraction of steps that train on the synthetic instructions, if there are any."""
    validations: int = 10
    """Number of validations, evenly spaced over the budget."""
    validation_episodes: int = 2400
    """Maximum number of val_unseen episodes in a validation. R4R has 45,000."""
    losses: tuple[str, ...] = ()
    """Import paths (package.module:Name) of custom losses to add to the training objective."""


@dataclass(frozen=True)
class NavigatorConfig:
    """All settings of a training run. Construction validates them, and imports no plugin."""

    model: ModelConfig = ModelConfig()
    train: TrainConfig = TrainConfig()
    budget: Budget = Budget()

    def __post_init__(self) -> None:
        validate_finite_fields(self)
        _validate_model(self.model)
        _validate_training(self.train)
        _validate_positive(self.budget, "budget.", "steps", "minutes")


@dataclass(frozen=True)
class SpeakerConfig:
    """Training and sampling of the speaker, which generates synthetic instructions."""

    MODEL: ClassVar = ModelConfig(width=192, feature_noise=1.0, geometry_noise=0.1, dropout=0.25)

    count: int = 100_000
    """Number of instructions to generate. R2R's training scans have over 150,000 R2R-like paths."""
    seed: int = 0
    """Random seed."""
    steps: int = 1200
    """Optimizer steps."""
    batch: int = 64
    """Batch size, in instructions."""
    rate: float = 4e-3
    """Peak learning rate."""
    weight_decay: float = 0.1
    """Weight decay."""
    words: int = 800
    """Output vocabulary size: the most frequent tokens of the training instructions, at most 4,000."""
    temperature: float = 0.7
    """Sampling temperature. Higher values give more diversity and more errors."""

    def __post_init__(self) -> None:
        validate_finite_fields(self)
        _validate_positive(self, "", "count", "steps", "batch", "rate", "words", "temperature")
        _validate_non_negative(self, "", "seed", "weight_decay")
        if self.words > MAX_SPEAKER_VOCABULARY_SIZE:
            raise UserError(f"--words must be <= {MAX_SPEAKER_VOCABULARY_SIZE}, got {self.words}.")


def _parse_option_value(text: str) -> Any:
    if text in ("true", "false"):
        return text == "true"
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text


def _validate_model(model: ModelConfig) -> None:
    _validate_positive(model, "model.", "heads", "components")
    _validate_non_negative(model, "model.", "text_layers", "layers", "memory_layers", "level_layers")
    _validate_non_negative(model, "model.", "feature_noise", "geometry_noise")
    _validate_fractions(model, "model.", "dropout", "feature_dropout")
    if model.width < MIN_WIDTH or model.width % math.lcm(2, model.heads) != 0:
        raise UserError(
            f"--model.width must be even, >= {MIN_WIDTH} and a multiple of --model.heads ({model.heads}), "
            f"got {model.width}."
        )
    for level in model.levels:
        if level not in BUILTIN_LEVELS and not is_import_path(level):
            raise UserError(
                f"--model.levels must be among {', '.join(BUILTIN_LEVELS)}, or import paths such as "
                f"package.module:Name, got {level!r}."
            )
    _validate_unique("--model.levels", list(model.levels))
    if model.policy is not None:
        _validate_import_path("--model.policy", model.policy)
    for option in model.options:
        key, separator, _ = option.partition("=")
        if not (separator and key.isidentifier()):
            raise UserError(f"--model.options must have the form key=value, got {option!r}.")
    _validate_unique("--model.options", [option.partition("=")[0] for option in model.options])


def _validate_training(train: TrainConfig) -> None:
    _validate_positive(train, "train.", "pretrain_batch", "finetune_batch", "cpu_pass", "muon_block_rows")
    _validate_positive(train, "train.", "validations", "validation_episodes")
    _validate_non_negative(train, "train.", "rate", "text_rate", "finetune_rate_factor")
    _validate_non_negative(train, "train.", "seed", "weight_decay", "teacher_weight")
    _validate_fractions(train, "train.", "pretrain_share", "augment_share", "mirror_share")
    _validate_fractions(train, "train.", "word_dropout", "expert_share")
    for import_path in train.losses:
        _validate_import_path("--train.losses", import_path)
    _validate_unique("--train.losses", list(train.losses))


def _validate_import_path(flag: str, text: str) -> None:
    if not is_import_path(text):
        raise UserError(f"{flag} must be an import path such as package.module:Name, got {text!r}.")


def _validate_unique(flag: str, names: list[str]) -> None:
    for name in names:
        if names.count(name) > 1:
            raise UserError(f"{flag} must not repeat an entry, got {name!r} {names.count(name)} times.")


def _validate_positive(section: object, prefix: str, *field_names: str) -> None:
    for name in field_names:
        value = getattr(section, name)
        if value is not None and value <= 0:
            raise UserError(f"{_format_flag(prefix, name)} must be > 0, got {value}.")


def _validate_non_negative(section: object, prefix: str, *field_names: str) -> None:
    for name in field_names:
        value = getattr(section, name)
        if value < 0:
            raise UserError(f"{_format_flag(prefix, name)} must be >= 0, got {value}.")


def _validate_fractions(section: object, prefix: str, *field_names: str) -> None:
    for name in field_names:
        value = getattr(section, name)
        if not 0 <= value <= 1:
            raise UserError(f"{_format_flag(prefix, name)} must be in [0, 1], got {value}.")


def _format_flag(prefix: str, field_name: str) -> str:
    return f"--{prefix}{field_name}".replace("_", "-")


PRESETS = {
    "base": NavigatorConfig(),
    "small": NavigatorConfig(train=TrainConfig(validations=5), budget=Budget(steps=1000)),
    "paper": NavigatorConfig(
        model=ModelConfig(
            text_model=weights.BERT,
            text_layers=9,
            width=768,
            heads=12,
            layers=4,
            memory_layers=1,
            level_layers=2,
            levels=("scene", "view", "instance"),
            match_words=False,
            align_words=False,
            intent_mlp=False,
            components=512,
            feature_noise=0,
            geometry_noise=0,
            feature_dropout=0.4,
        ),
        train=TrainConfig(
            pretrain_share=0.8,
            finetune_batch=8,
            cpu_pass=16,
            rate=5e-5,
            text_rate=5e-5,
            finetune_rate_factor=0.2,
            weight_decay=0.1,
            mirror_share=0,
            word_dropout=0.15,
            teacher_weight=0.2,
            expert_share=0,
            validations=125,
        ),
        budget=Budget(steps=125_000),
    ),
}
