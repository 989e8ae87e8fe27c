"""Resolves the model settings that depend on files: what the maps support, and where the text model is."""

import logging
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from gsvln.navigator.config import ModelConfig, is_import_path
from gsvln.navigator.data.shards import has_map, has_text_encoder
from gsvln.navigator.runs.directory import RunDirectory
from gsvln.navigator.runs.recording import read_previous_metadata
from gsvln.shared.errors import UserError
from gsvln.shared.weights import CHECKSUMS, TEXT_FILES, Weights, find_weights

log = logging.getLogger(__name__)


def adapt_model_to_maps(model: ModelConfig, maps: Path, scan: str, explicit_keys: Collection[str]) -> ModelConfig:
    """Disable the default components that the shards cannot support, or raise UserError if they were requested.

    Args:
        model: The requested settings.
        maps: The directory of the shards.
        scan: The scan whose shard represents the directory.
        explicit_keys: The dotted keys that the user set.
    """
    if model.levels and not has_map(maps, scan):
        if "model.levels" in explicit_keys or any(map(is_import_path, model.levels)):
            raise UserError(
                f"--model.levels {' '.join(model.levels)} needs Gaussian maps, but {maps} holds only imported views. "
                "Omit --model.levels, or name other --maps."
            )
        log.warning("These shards hold imported views and no map, so this is the no-map agent.")
        model = replace(model, levels=())
    if model.match_words and not has_text_encoder(maps, scan):
        if "model.match_words" in explicit_keys:
            raise UserError(
                f"--model.match-words needs the text encoder of the features, but the shards in {maps} name none. "
                "Omit --model.match-words, or name other --maps."
            )
        log.warning("These maps name no text encoder, so word-to-object matching is disabled.")
        model = replace(model, match_words=False)
    return model


def resolve_text_model(name: str, is_explicit: bool, run: RunDirectory, parent: RunDirectory | None) -> Weights:
    """Locate the text model, in a run's text directory where a checkpoint provides its weights.

    Args:
        name: The value of `model.text_model`: a name, a directory, or a recorded SHA-256.
        is_explicit: Whether the user set it. A name that only a run.json gives is not downloaded unless it is pinned.
        run: The run to train.
        parent: The run that provides the initial weights, if any.
    """
    source = run if read_previous_metadata(run) else parent
    if source is None:
        return _find_pretrained_model(name, download=True)
    metadata = source.read_metadata()
    checksum = metadata.config.model.text_model
    is_recorded = name in (metadata.text_model_name, checksum)
    is_downloadable = is_explicit or not is_recorded or name in CHECKSUMS
    # A new run loads an available model even with a parent: random initialization would change its random draws.
    uses_checkpoint = run.get_checkpoint_path("last").exists() or (parent and not is_downloadable)
    if is_recorded and uses_checkpoint and not source.list_missing_text_files():
        return Weights(source.text_directory.absolute() / TEXT_FILES[0], checksum, metadata.text_model_name)
    hint = f"Name the text model of {source.path}, whose SHA-256 is {checksum}, with --model.text-model."
    try:
        weights = _find_pretrained_model(name, is_downloadable)
    except UserError as error:
        if is_downloadable:
            raise
        raise UserError(f"the text model {name} is not on this machine. {hint}") from error
    if weights.sha256 != checksum:
        raise UserError(f"model.text_model: expected {metadata.text_model_name}, got {name}. {hint}")
    return weights


def _find_pretrained_model(name: str, download: bool) -> Weights:
    """Find the model `name`, and make a local name independent of the working directory."""
    weights = find_weights(name, TEXT_FILES, download)
    local_path = Path(name).expanduser()
    return replace(weights, name=str(local_path.absolute())) if local_path.exists() else weights
