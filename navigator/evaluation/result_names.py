"""Names an evaluation's files, so that a result on other data never replaces the result on the run's data."""

import logging
from contextlib import suppress
from pathlib import Path

from gsvln.navigator.environment.tasks import load_split
from gsvln.navigator.evaluation.result_cache import ResultStore
from gsvln.navigator.runs.directory import RunDirectory
from gsvln.navigator.runs.fingerprints import hash_split
from gsvln.shared.data import DataDirectory, PathOverrides
from gsvln.shared.errors import UserError
from gsvln.shared.files import compute_fingerprint

log = logging.getLogger(__name__)


def name_file_result(episodes_file: Path, checkpoint: str, inputs: dict[str, str]) -> str:
    """Return the file stem for the result of `checkpoint` on `episodes_file`, whose fingerprints are `inputs`."""
    return f"{episodes_file.stem}.{compute_fingerprint([checkpoint, inputs])[:8]}"


def name_split_result(
    run: RunDirectory, split: str, checkpoint: str, directories: tuple[DataDirectory, Path], store: ResultStore
) -> str:
    """Return the file stem for a result on a split, with a hash of the inputs if they are not the run's.

    Args:
        run: The evaluated run.
        split: The name of the split.
        checkpoint: "best" or "last".
        directories: The evaluated data and map directories.
        store: The output directory, with the fingerprints of this evaluation.
    """
    name = split if checkpoint == "best" else f"{split}.{checkpoint}"
    inputs = store.made_by["inputs"]
    expected_inputs = (
        run.read_metadata().splits.get(split)
        or store.read_run_metrics(name).get("inputs")
        or _hash_recorded_split(run, split, directories)
    )
    changed_keys = [key for key, digest in inputs.items() if expected_inputs.get(key, digest) != digest]
    if not changed_keys:
        return name
    log.warning("These %s are not the run's own, so its %s.json stays as it is.", " and ".join(changed_keys), name)
    return f"{name}.{compute_fingerprint(inputs)[:8]}"


def _hash_recorded_split(run: RunDirectory, split: str, directories: tuple[DataDirectory, Path]) -> dict[str, str]:
    """Fingerprint `split` in the run's recorded directories, unless they are the evaluated `directories`."""
    metadata = run.read_metadata()
    hashes = {}
    with suppress(UserError):  # The recorded directories may no longer exist.
        data, maps = run.resolve_paths(PathOverrides())
        if (data, maps) != directories:
            hashes = hash_split(load_split(data, metadata.task, split), data, maps, run.list_records())
    if split in metadata.inputs.episodes:
        hashes["episodes"] = metadata.inputs.episodes[split]
    return hashes
