"""References to the pretrained segmenter and encoder: identified by weight hashes, and loaded only when needed."""

import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from gsvln.preprocess.config import ENCODERS, SEGMENTERS, ClipConfig, ModelKind, SegmentConfig
from gsvln.preprocess.semantics.encoders.clip_config import get_vision_variants, read_clip_config
from gsvln.preprocess.stages import ENCODER_SETTINGS, Settings
from gsvln.shared.errors import UserError
from gsvln.shared.weights import CHECKSUMS, CLIP_FILES, Weights, find_files, find_weights

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class PretrainedModel:
    """A picklable reference to the segmenter or the encoder that `config` names."""

    config: SegmentConfig | ClipConfig
    recorded_settings: Mapping[str, Any] | None = None
    """Settings of existing maps built with a model of this name. They identify it even if its files were deleted."""

    @property
    def section(self) -> str:
        """The section of `MapConfig` that configures this model."""
        return "segment" if isinstance(self.config, SegmentConfig) else "clip"

    @property
    def kind(self) -> ModelKind:
        """The entry of `SEGMENTERS` or `ENCODERS` that `config.kind` selects."""
        registry = SEGMENTERS if self.section == "segment" else ENCODERS
        return registry[self.config.kind]

    @cached_property
    def identity(self) -> Settings:
        """The settings that shards record instead of the model's name, since a name does not determine the weights."""
        model_key = f"{self.section}.model"
        if self.config.model in CHECKSUMS:
            return {model_key: CHECKSUMS[self.config.model]}
        if self.recorded_settings and not self.is_available_locally():
            identity_keys = {model_key, *ENCODER_SETTINGS} if self.section == "clip" else {model_key}
            return {key: value for key, value in self.recorded_settings.items() if key in identity_keys}
        variants = (
            get_vision_variants(read_clip_config(self._resolved_weights)) if self.kind.files == CLIP_FILES else {}
        )
        variant_settings = {f"clip.{option}": value for option, value in variants.items()}
        return {model_key: self._resolved_weights.sha256} | variant_settings

    @property
    def weights(self) -> Weights:
        """The weight files, downloaded if necessary and verified against `identity`."""
        expected_sha256 = self.identity[f"{self.section}.model"]
        is_known_only_by_hash = self.config.model == expected_sha256
        if is_known_only_by_hash or self._resolved_weights.sha256 != expected_sha256:
            raise UserError(
                f"these maps were built with the weights of SHA-256 {expected_sha256}. "
                f"Specify that model, as in `gsvln maps --{self.section}.model NAME`."
            )
        return self._resolved_weights

    def load(self, device: "torch.device") -> Any:
        """Load the model onto `device`, and return it as a `Segmenter` or an `Encoder`."""
        loader = pkgutil.resolve_name(self.kind.loader)
        return loader(self.weights, self.config, device)

    def is_available_locally(self) -> bool:
        """Return whether the model's files are available without a download."""
        try:
            return bool(find_files(self.config.model, self.kind.files, download=False))
        except UserError:
            return False

    @cached_property
    def _resolved_weights(self) -> Weights:
        """The cached value is pickled too, so workers receive the driver's path and need no network."""
        return find_weights(self.config.model, self.kind.files)
