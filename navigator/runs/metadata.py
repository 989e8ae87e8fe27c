"""The typed content of run.json. Files of earlier formats are migrated when they are read. Imports no PyTorch."""

import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from gsvln.navigator.config import Budget, ModelConfig, NavigatorConfig, TrainConfig
from gsvln.navigator.environment.tasks import TASKS, Task
from gsvln.shared.errors import UserError
from gsvln.shared.files import read_json, write_json
from gsvln.shared.weights import PINNED_NAMES

FORMAT_VERSION = 4  # of run.json and of checkpoints
METADATA_FILE = "run.json"
REQUIRED_KEYS = {"version", "settings", "budget", "inputs", "paths"}  # present in every format
# These model components were added in format 4, so earlier policies lack them.
MODEL_SETTINGS_BEFORE_FORMAT_4 = {"match_words": False, "align_words": False, "intent_mlp": False}

CodeVersion = dict[str, Any]


@dataclass(frozen=True)
class RunInputs:
    """Fingerprints of the training inputs, which must not change during a run."""

    maps: dict[str, Any]  # by tier: its fingerprint, its settings, and a fingerprint for every scan
    episodes: dict[str, str]  # by source: train, val_unseen and augment
    synthetic_instructions: int  # the count, including the parent run's
    graphs: dict[str, str] | None = None  # by scan; None in format 1
    boxes: str | None = None  # REVERIE only; None in format 1
    start_from: str | None = None  # the SHA-256 of the parent run's best checkpoint

    def to_dict(self) -> dict[str, Any]:
        """Return the fingerprints that were recorded."""
        return {name: value for name, value in asdict(self).items() if value is not None}


@dataclass(frozen=True)
class RunArguments:
    """The arguments that let `gsvln train` resume without flags. gsvln 0.4.0 and earlier recorded none."""

    preset: str | None = None
    text_model: str | None = None  # its name or directory
    clip: str | None = None
    augment: tuple[str, ...] = ()
    start_from: str | None = None


@dataclass(frozen=True)
class RunMetadata:
    """The settings, inputs and code of a run."""

    task_name: str
    config: NavigatorConfig  # `model.text_model` is the SHA-256 of the pretrained weights
    inputs: RunInputs
    paths: dict[str, str | None]  # the fields of DataDirectory, and maps
    directory: str | None  # the run's location at training time; None in format 1
    code: tuple[CodeVersion | None, ...]  # every version that trained it; None for format 1
    seen_scans: tuple[str, ...] | None  # the training scans, including the parent run's; None in format 1
    splits: dict[str, dict[str, str]]  # the fingerprints of val_unseen; empty in format 1
    arguments: RunArguments = RunArguments()
    plugins: dict[str, str] = field(default_factory=dict)  # source hashes by import path
    start_from_experiment: dict[str, Any] | None = None
    budget_extended: bool = False

    @property
    def task(self) -> Task:
        """The task that the run was trained on."""
        return TASKS[self.task_name]

    @property
    def text_model_name(self) -> str:
        """The name of the text model, or its SHA-256 if the name is unknown."""
        checksum = self.config.model.text_model
        return self.arguments.text_model or PINNED_NAMES.get(checksum, checksum)

    @property
    def settings(self) -> dict[str, Any]:
        """The task and the model and training settings, as run.json nests them."""
        return {"task": self.task_name, "model": asdict(self.config.model), "train": asdict(self.config.train)}

    def relocate_path(self, recorded_path: str, run_path: Path) -> Path:
        """Return the location of `recorded_path` for a run that is now at `run_path`.

        A project that was copied or moved as a whole reads its own files, not the original's.
        """
        if self.directory is None or Path(self.directory) == run_path.absolute():
            return Path(recorded_path)
        relative_path = os.path.relpath(recorded_path, self.directory)
        relocated_path = Path(os.path.normpath(run_path.absolute() / relative_path))
        return relocated_path if relocated_path.exists() else Path(recorded_path)

    def relocate_data_paths(self, run_path: Path) -> dict[str, Path]:
        """Apply `relocate_path` to the recorded data and map directories, for a run that is now at `run_path`."""
        return {name: self.relocate_path(path, run_path) for name, path in self.paths.items() if path}


def read_metadata(run_path: Path) -> RunMetadata:
    """Read and migrate the run.json in `run_path`. Raise UserError if it is missing, foreign, invalid or too new."""
    path = run_path / METADATA_FILE
    if not path.exists():
        raise UserError(f"{run_path} holds no run. Check the path, or create a run with `make train`.")
    content = read_json(path)
    if not (isinstance(content, dict) and content.keys() >= REQUIRED_KEYS and isinstance(content["version"], int)):
        raise UserError(f"{path} was not written by gsvln, so {run_path} is not its run. Name another directory.")
    validate_format_version(path, content["version"])
    try:
        return _parse_metadata(content)
    except (UserError, AttributeError, KeyError, TypeError, ValueError) as error:
        reason = str(error).replace("--", "").removesuffix(".")  # These are keys of the file, not flags.
        raise UserError(
            f"{path} has settings that this gsvln cannot use ({reason}). Restore it, or use the gsvln that wrote it."
        ) from error


def write_metadata(run_path: Path, metadata: RunMetadata) -> None:
    """Write `metadata` to the run.json in `run_path` atomically, in the current format."""
    content = {
        "version": FORMAT_VERSION,
        "settings": metadata.settings,
        "budget": asdict(metadata.config.budget),
        "budget_extended": metadata.budget_extended,
        "arguments": asdict(metadata.arguments),
        "plugins": metadata.plugins,
        "inputs": metadata.inputs.to_dict(),
        "seen_scans": metadata.seen_scans,
        "splits": metadata.splits,
        "start_from_experiment": metadata.start_from_experiment,
        "paths": metadata.paths,
        "folder": metadata.directory,
        "code": metadata.code,
    }
    write_json(run_path / METADATA_FILE, content)


def validate_format_version(path: Path, version: int) -> None:
    """Raise UserError if `version`, the format of the file at `path`, is newer than this gsvln."""
    if version > FORMAT_VERSION:
        raise UserError(f"{path} has format {version}, and this gsvln reads {FORMAT_VERSION}. Upgrade gsvln.")


def get_checkpoint_path(run_path: Path, checkpoint: str) -> Path:
    """Return the path of `checkpoint`, "best" or "last", in `run_path`."""
    return run_path / f"{checkpoint}.safetensors"


def has_checkpoint(run_path: Path) -> bool:
    """Return whether training has begun in `run_path`, which fixes the run's settings."""
    return any(get_checkpoint_path(run_path, checkpoint).exists() for checkpoint in ("best", "last"))


def _parse_metadata(content: dict[str, Any]) -> RunMetadata:
    """Convert run.json of any format. This is the only code that knows which keys the earlier formats lack."""
    settings = content["settings"]
    if settings["task"] not in TASKS:
        raise ValueError(f"there is no task {settings['task']}")
    config = NavigatorConfig(
        ModelConfig(**_convert_lists(MODEL_SETTINGS_BEFORE_FORMAT_4 | settings["model"])),
        TrainConfig(**_convert_lists(settings["train"])),
        Budget(**content["budget"]),
    )
    seen_scans = content.get("seen_scans")
    return RunMetadata(
        task_name=settings["task"],
        config=config,
        inputs=RunInputs(**content["inputs"]),
        paths=dict(content["paths"]),
        directory=content.get("folder"),
        code=tuple(content.get("code", [None])),
        seen_scans=None if seen_scans is None else tuple(seen_scans),
        splits=content.get("splits", {}),
        arguments=RunArguments(**_convert_lists(content.get("arguments", {}))),
        plugins=dict(content.get("plugins", {})),
        start_from_experiment=content.get("start_from_experiment"),
        budget_extended=content.get("budget_extended", True),  # Without the key, an extension cannot be ruled out.
    )


def _convert_lists(section: dict[str, Any]) -> dict[str, Any]:
    """Convert JSON lists to the tuples that frozen dataclasses hold."""
    return {name: tuple(value) if isinstance(value, list) else value for name, value in section.items()}
