"""Records of the plugins that this account has trained a run directory with.

Importing a plugin executes its code, and anyone can write an import path into a run.json. The records are therefore
outside the run, in the user's cache directory, and a copy of the run has none.
"""

import logging
from collections.abc import Iterable
from pathlib import Path

from gsvln.shared.cache import get_cache_directory
from gsvln.shared.errors import UserError
from gsvln.shared.files import compute_fingerprint, write_json

log = logging.getLogger(__name__)


def record_trust(run_path: Path, import_paths: Iterable[str]) -> None:
    """Record that the user trains the run in `run_path` with the plugins at `import_paths`."""
    for import_path in import_paths:
        path = _get_record_path(run_path, import_path)
        try:
            write_json(path, {"run": str(run_path.resolve()), "import_path": import_path})
        except (OSError, UserError) as error:
            log.warning("Cannot write %s (%s). Later commands on this run need --trust %s.", path, error, import_path)


def has_trust_record(run_path: Path, import_path: str) -> bool:
    """Return whether this account has trained the run in `run_path` with the plugin at `import_path`."""
    return _get_record_path(run_path, import_path).exists()


def _get_record_path(run_path: Path, import_path: str) -> Path:
    directory = get_cache_directory()
    return directory / "trusted" / f"{compute_fingerprint([str(run_path.resolve()), import_path])}.json"
