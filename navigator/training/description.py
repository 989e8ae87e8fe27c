"""Describes a training job's inputs for its run directory: the metadata and the index of training episodes."""

from dataclasses import asdict, replace
from pathlib import Path

from gsvln.navigator.config import NavigatorConfig
from gsvln.navigator.model.factory import list_policy_records
from gsvln.navigator.model.text import InstructionTokenizer
from gsvln.navigator.plugins import hash_plugin_source, list_import_paths
from gsvln.navigator.runs import fingerprints
from gsvln.navigator.runs.directory import RunDirectory
from gsvln.navigator.runs.metadata import RunArguments, RunInputs, RunMetadata
from gsvln.navigator.runs.overlap import EpisodeHasher, TrainingIndex, load_training_index
from gsvln.navigator.runs.provenance import describe_experiment
from gsvln.navigator.training.inputs import TrainingEpisodes
from gsvln.shared.files import hash_file
from gsvln.shared.version import get_code_version


def describe_run(
    run: RunDirectory,
    task_name: str,
    config: NavigatorConfig,
    episodes: TrainingEpisodes,
    maps: Path,
    arguments: RunArguments,
) -> RunMetadata:
    """Fingerprint a job's inputs, and return its metadata without any parent run.

    Args:
        run: The output directory.
        task_name: A key of `TASKS`.
        config: The final settings, with the SHA-256 of the text model in place of its name.
        episodes: The job's episodes.
        maps: The directory of the shards.
        arguments: The arguments to record for resuming.
    """
    data = episodes.data
    scans = episodes.list_scans()
    record_types = list_policy_records(config.model, episodes.task)
    sources = {"train": episodes.train, "val_unseen": episodes.val_unseen, "augment": episodes.augment}
    map_sources = fingerprints.describe_map_sources(maps, scans, record_types)
    validation_hashes = fingerprints.hash_split(episodes.val_unseen, data, maps, record_types)
    inputs = RunInputs(
        maps=map_sources,
        episodes={name: fingerprints.hash_episodes(source) for name, source in sources.items()},
        synthetic_instructions=len(episodes.augment),
        graphs=fingerprints.hash_graphs(data, scans),
        boxes=validation_hashes.get("boxes"),
    )
    paths = asdict(data) | {"maps": maps}
    return RunMetadata(
        task_name=task_name,
        config=config,
        inputs=inputs,
        paths={name: str(path.absolute()) if path else None for name, path in paths.items()},
        directory=str(run.path.absolute()),
        code=(get_code_version(),),
        seen_scans=tuple(episodes.list_training_scans()),
        splits={"val_unseen": validation_hashes},
        arguments=arguments,
        plugins={import_path: hash_plugin_source(import_path) for import_path in list_import_paths(config)},
    )


def add_lineage(metadata: RunMetadata, parent: RunDirectory) -> RunMetadata:
    """Return `metadata` with the checkpoint, the training scans and the synthetic instruction count of `parent`."""
    parent_metadata = parent.read_metadata()
    inputs = replace(
        metadata.inputs,
        start_from=hash_file(parent.find_checkpoint("best")),
        synthetic_instructions=metadata.inputs.synthetic_instructions + parent_metadata.inputs.synthetic_instructions,
    )
    return replace(
        metadata,
        inputs=inputs,
        seen_scans=_merge_seen_scans(metadata, parent_metadata),
        start_from_experiment=describe_experiment(parent),
        arguments=replace(metadata.arguments, start_from=str(parent.path.absolute())),
    )


def copy_lineage(metadata: RunMetadata, previous: RunMetadata, run_path: Path) -> RunMetadata:
    """Return `metadata` with the lineage in `previous`, for a run at `run_path` that resumes without its parent."""
    inputs = replace(
        metadata.inputs,
        start_from=previous.inputs.start_from,
        synthetic_instructions=previous.inputs.synthetic_instructions,
    )
    parent_path = previous.arguments.start_from and str(previous.relocate_path(previous.arguments.start_from, run_path))
    return replace(
        metadata,
        inputs=inputs,
        seen_scans=_merge_seen_scans(metadata, previous),
        start_from_experiment=previous.start_from_experiment,
        arguments=replace(metadata.arguments, start_from=parent_path),
    )


def write_training_index(run: RunDirectory, episodes: TrainingEpisodes, parent: RunDirectory | None) -> None:
    """Index `episodes` and the training data of `parent` in `run`, whose metadata is already written."""
    index = TrainingIndex()
    hasher = EpisodeHasher(episodes.data, InstructionTokenizer(run.text_directory))
    index.add_episodes("train", episodes.train, episodes.task, hasher)
    index.add_episodes("augment", episodes.augment, episodes.task, hasher)
    if parent:
        index.inherit_index(load_training_index(parent, episodes.data))
    elif run.read_metadata().inputs.start_from:
        index.unchecked.append("start_from")
    index.write_file(run.training_index_path)


def _merge_seen_scans(first: RunMetadata, second: RunMetadata) -> tuple[str, ...]:
    return tuple(sorted({*(first.seen_scans or ()), *(second.seen_scans or ())}))
