"""A run directory: its files, and the navigators that its checkpoints hold."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

from gsvln.navigator.agent import Navigator
from gsvln.navigator.config import Budget, NavigatorConfig
from gsvln.navigator.data.feature_store import RecordType
from gsvln.navigator.model.factory import build_policy, list_policy_records
from gsvln.navigator.model.interface import NavigationPolicy
from gsvln.navigator.model.text import InstructionTokenizer
from gsvln.navigator.plugins import hash_plugin_source, list_import_paths
from gsvln.navigator.runs.checkpoints import load_weights, read_checkpoint, read_state
from gsvln.navigator.runs.compatibility import validate_map_settings
from gsvln.navigator.runs.metadata import RunMetadata, get_checkpoint_path, read_metadata
from gsvln.navigator.runs.trust import has_trust_record
from gsvln.shared.data import DataDirectory, PathOverrides, get_generated_graph_directory
from gsvln.shared.devices import select_device
from gsvln.shared.errors import UserError
from gsvln.shared.graphs import Graph
from gsvln.shared.row_order import align_data
from gsvln.shared.weights import TEXT_FILES

TEXT_DIRECTORY = "text"
TEXT_METADATA_FILES = TEXT_FILES[1:]  # The weights are in the checkpoints.


@dataclass(frozen=True)
class RunDirectory:
    """Read access to one run. A `checkpoint` argument is "best" or "last".

    Args:
        path: The run's directory.
        trusted: The import paths of plugins that the user has named, and that the run may therefore import.
    """

    path: Path
    trusted: Sequence[str] = field(default=(), compare=False)

    @property
    def training_index_path(self) -> Path:
        """The file with the hashes of the training episodes. Runs of gsvln 0.4.0 and earlier have none."""
        return self.path / "trained_on.safetensors"

    @property
    def text_directory(self) -> Path:
        """The directory with the text encoder's config and tokenizer, so that evaluation needs no download."""
        if missing_paths := self.list_missing_text_files():
            raise UserError(
                f"{missing_paths[0]} is missing. Copy the run's text/ directory too, or repeat its `gsvln train` "
                "command, which writes it again."
            )
        return self.path / TEXT_DIRECTORY

    def list_missing_text_files(self) -> list[Path]:
        """List the files that the text directory lacks."""
        paths = [self.path / TEXT_DIRECTORY / name for name in TEXT_METADATA_FILES]
        return [path for path in paths if not path.is_file()]

    def read_metadata(self) -> RunMetadata:
        """Read run.json, migrated to the current format."""
        return read_metadata(self.path)

    def get_checkpoint_path(self, checkpoint: str) -> Path:
        """Return the path of `checkpoint`, which need not exist."""
        return get_checkpoint_path(self.path, checkpoint)

    def find_checkpoint(self, checkpoint: str) -> Path:
        """Return the path of `checkpoint`, or raise UserError if it is missing."""
        path = self.get_checkpoint_path(checkpoint)
        if path.exists():
            return path
        hint = "Restore it, or repeat the run's `gsvln train` command, which writes one."
        if self.get_checkpoint_path("last").exists():
            hint += " `gsvln eval --checkpoint last` scores the last weights as they are."
        raise UserError(f"{path} is missing. {hint}")

    def has_exhausted_budget(self, budget: Budget) -> bool:
        """Return whether the last checkpoint is at the end of `budget`."""
        path = self.get_checkpoint_path("last")
        if not path.exists():
            return False
        state = read_state(path)
        return budget.compute_progress(state["step"], state["seconds"]) >= 1

    def resolve_paths(self, overrides: PathOverrides) -> tuple[DataDirectory, Path]:
        """Return the data and map directories: those of training, except where `overrides` names others."""
        paths = self.read_metadata().relocate_data_paths(self.path)
        if overrides.data:
            paths = {"maps": paths["maps"]}
        elif overrides.maps and get_generated_graph_directory(overrides.maps).is_dir():
            paths["connectivity_dir"] = get_generated_graph_directory(overrides.maps)
        paths |= {name: path for name, path in asdict(overrides).items() if path}
        maps = paths.pop("maps")
        data = DataDirectory(**paths)
        if not data.connectivity.is_dir():
            raise UserError(f"there are no graphs at {data.connectivity}. Name the run's data directory with --data.")
        if not any(maps.glob("*.h5")):
            raise UserError(f"there are no shards in {maps}. Name the run's maps, as in `gsvln eval --maps DIR`.")
        return align_data(data, maps), maps

    def list_model_plugins(self) -> list[str]:
        """List the import paths of the run's policy and levels. Inference needs none of its losses."""
        return list_import_paths(NavigatorConfig(self.read_metadata().config.model))

    def is_trusted(self, import_path: str) -> bool:
        """Return whether the user has named `import_path`, or has trained this directory with it."""
        return import_path in self.trusted or has_trust_record(self.path, import_path)

    def validate_trust(self, import_paths: Iterable[str]) -> None:
        """Raise UserError unless all `import_paths` are trusted."""
        if untrusted := [path for path in import_paths if not self.is_trusted(path)]:
            raise UserError(
                f"{self.path} needs {' and '.join(untrusted)}, and importing a plugin executes its code. If you "
                f"trust that code, add --trust {' '.join(untrusted)} (in Python, trust={untrusted})."
            )

    def validate_plugins(self, import_paths: Sequence[str]) -> None:
        """Import the plugins at `import_paths` if they are trusted, and compare their source with the recorded one."""
        self.validate_trust(import_paths)
        expected_hashes = self.read_metadata().plugins
        for import_path in import_paths:
            actual_hash = hash_plugin_source(import_path)
            if actual_hash != expected_hashes.get(import_path):
                raise UserError(
                    f"the source of {import_path} has changed since {self.path} was trained: expected the hash "
                    f"{expected_hashes.get(import_path)}, got {actual_hash}. Restore that source, or train a new run."
                )

    def list_records(self) -> list[RecordType]:
        """List the record types that the run's policy reads from the shards."""
        self.validate_trust(self.list_model_plugins())
        metadata = self.read_metadata()
        return list_policy_records(metadata.config.model, metadata.task)

    def validate_compatible_maps(self, maps: Path, scans: Sequence[str]) -> None:
        """Raise UserError unless the features of `scans` in `maps` are compatible with the training features."""
        validate_map_settings(self.path, self.read_metadata().inputs.maps, maps, scans, self.list_records())

    def load_navigator(self, checkpoint: str, graphs: Sequence[Graph], maps: Path) -> Navigator:
        """Load `checkpoint` onto the default device, with the features of `graphs` from `maps`."""
        self.validate_compatible_maps(maps, [graph.scan for graph in graphs])
        policy = self.load_policy(checkpoint)
        return Navigator.from_maps(policy, InstructionTokenizer(self.text_directory), graphs, maps, select_device())

    def load_policy(self, checkpoint: str) -> NavigationPolicy:
        """Build the run's policy on the CPU, with the weights of `checkpoint`."""
        metadata = self.read_metadata()
        self.validate_plugins(self.list_model_plugins())
        feature_dim = read_state(self.find_checkpoint(checkpoint))["clip"]
        policy = build_policy(metadata.config.model, metadata.task, feature_dim, self.text_directory, pretrained=False)
        self.load_policy_weights(policy, checkpoint)
        return policy

    def load_policy_weights(self, policy: NavigationPolicy, checkpoint: str) -> None:
        """Load the weights of `checkpoint` into `policy`."""
        path = self.find_checkpoint(checkpoint)
        load_weights(policy, read_checkpoint(path, "policy."), path)
