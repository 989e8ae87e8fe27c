"""Checkpoint files: checksummed tensors and the training state, in safetensors format."""

import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn

from gsvln.navigator.config import TrainConfig
from gsvln.navigator.runs import migrations
from gsvln.navigator.runs.metadata import FORMAT_VERSION, validate_format_version
from gsvln.shared.errors import UserError
from gsvln.shared.files import write_atomically

OPTIMIZER_PREFIX = "optimiser."


def write_checkpoint(path: Path, tensors: dict[str, Tensor], state: dict[str, Any]) -> None:
    """Write `tensors` with their checksums, and the JSON-serializable `state`, to `path` atomically."""
    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    checksums = {name: _compute_checksum(tensor) for name, tensor in tensors.items()}
    metadata = {"version": str(FORMAT_VERSION), "state": json.dumps(state), "checksums": json.dumps(checksums)}
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(save(tensors, metadata))


def read_checkpoint(path: Path, prefix: str = "") -> dict[str, Tensor]:
    """Read and verify the tensors in `path` whose migrated names begin with `prefix`, and strip that prefix."""
    with _open_checkpoint(path) as (file, version):
        checksums = json.loads(file.metadata()["checksums"])
        stored_names = migrations.drop_unused_weights(list(checksums)) if version == 1 else checksums
        tensors = {}
        for stored_name in stored_names:
            name = migrations.migrate_tensor_name(stored_name, version)
            if not name.startswith(prefix):
                continue
            tensor = file.get_tensor(stored_name).clone()
            if _compute_checksum(tensor) != checksums[stored_name]:
                raise ValueError(f"{stored_name} fails its checksum")
            tensors[name.removeprefix(prefix)] = tensor
    return tensors


def read_training_checkpoint(path: Path, config: TrainConfig) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Read the weights and the optimizer state in `path`. `config` determines format 1's parameter groups."""
    weights = read_checkpoint(path)
    optimizer_names = [name for name in weights if name.startswith(OPTIMIZER_PREFIX)]
    optimizer_state = {name.removeprefix(OPTIMIZER_PREFIX): weights.pop(name) for name in optimizer_names}
    with _open_checkpoint(path) as (file, version):
        if version == 1:
            names = [name for name in json.loads(file.metadata()["checksums"]) if not name.startswith(OPTIMIZER_PREFIX)]
            shapes = {name: file.get_slice(name).get_shape() for name in names}
            optimizer_state = migrations.migrate_optimizer_state(optimizer_state, shapes, config)
    return weights, optimizer_state


def read_state(path: Path) -> dict[str, Any]:
    """Read the training state in `path`, such as the step and the validation score, without any tensor."""
    with _open_checkpoint(path) as (file, _):
        return json.loads(file.metadata()["state"])


def load_weights(module: nn.Module, tensors: dict[str, Tensor], path: Path) -> None:
    """Load `tensors` into `module`, or raise a UserError that names their file, `path`."""
    try:
        module.load_state_dict(tensors)
    except RuntimeError as error:
        raise UserError(f"{path} does not fit a model of these settings and this task: {error}") from error


@contextmanager
def _open_checkpoint(path: Path) -> Iterator[tuple[Any, int]]:
    """Yield the open file and its format version, and convert any sign of corruption to a UserError."""
    try:
        with safe_open(path, "pt") as file:
            version = int(file.metadata()["version"])
            validate_format_version(path, version)
            yield file, version
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise UserError(f"{path} is damaged ({error}). Restore it, or train again in another directory.") from error


def _compute_checksum(tensor: Tensor) -> int:
    return zlib.crc32(tensor.numpy().reshape(-1).data)
