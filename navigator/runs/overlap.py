"""An index of the episodes that a run was trained on, to count their overlap with evaluated episodes."""

import hashlib
import string
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Int

from gsvln.navigator.data.episodes import Episode
from gsvln.navigator.environment.tasks import TASKS, MissingSplit, Task, load_split
from gsvln.navigator.model.text import InstructionTokenizer
from gsvln.navigator.runs import fingerprints
from gsvln.navigator.runs.checkpoints import read_checkpoint, read_state, write_checkpoint
from gsvln.navigator.runs.directory import RunDirectory
from gsvln.shared.data import DataDirectory, PathOverrides
from gsvln.shared.errors import UserError

SOURCES = ("train", "augment", "start_from")
IGNORED_CHARACTERS = (string.punctuation + string.whitespace).encode()

Hashes = Int[np.ndarray, " hash"]


def normalize_text(text: str) -> bytes:
    """Return `text` in lower case, without ASCII punctuation and whitespace, which tokenization changes."""
    return text.lower().encode(errors="replace").translate(None, IGNORED_CHARACTERS)


@dataclass(frozen=True)
class EpisodeHasher:
    """Identifies episodes independently of ids, headings, node numbering and file format."""

    data: DataDirectory
    tokenizer: InstructionTokenizer

    def normalize_instruction(self, episode: Episode) -> bytes:
        """Return the normalized instruction, which is equal for a text and its token ids."""
        if isinstance(episode.instruction, str):
            return normalize_text(episode.instruction)
        return b"".join(self._token_texts.get(token, b"") for token in episode.instruction)

    def hash_episode(self, episode: Episode) -> int:
        """Hash the scan, the start viewpoint and the instruction."""
        return _hash_bytes(self._encode_route(episode.scan, episode.path[:1]) + self.normalize_instruction(episode))

    def hash_prefixes(self, episode: Episode) -> list[int]:
        """Hash the episode with each prefix of its instruction, to find the first of two that R4R concatenates."""
        start = self._encode_route(episode.scan, episode.path[:1])
        prefixes = accumulate(map(normalize_text, self.tokenizer.decode_instruction(episode).split()))
        return [_hash_bytes(start + text) for text in prefixes]

    def hash_route(self, scan: str, path: Sequence[int]) -> int:
        """Hash the viewpoint ids of the nodes in `path`."""
        return _hash_bytes(self._encode_route(scan, path))

    def _encode_route(self, scan: str, path: Sequence[int]) -> bytes:
        viewpoints = self.data.graph(scan).viewpoints
        return "/".join([scan, *(viewpoints[node] for node in path), ""]).encode()

    @cached_property
    def _token_texts(self) -> dict[int, bytes]:
        tokens = self.tokenizer.tokenizer.get_vocab()
        # Special tokens, such as [CLS] and [PAD], have no text.
        return {index: normalize_text(token) for token, index in tokens.items() if not token.startswith("[")}


@dataclass
class TrainingIndex:
    """Sorted hashes of training episodes and routes."""

    hashes: dict[str, Hashes] = field(default_factory=dict)  # keyed "<source>.episodes" and "<source>.routes"
    unchecked: list[str] = field(default_factory=list)  # sources whose episodes are unknown, entirely or in part

    def add_episodes(self, source: str, episodes: Sequence[Episode], task: Task, hasher: EpisodeHasher) -> None:
        """Index `episodes` under `source`. On R4R, also index the R2R episodes that they concatenate."""
        routes = {(episode.scan, episode.path) for episode in episodes}
        components = _load_components(routes, hasher.data) if task.follows_path and routes else []
        routes.update((episode.scan, episode.path) for episode in components)
        self.hashes[f"{source}.episodes"] = _sort_hashes(map(hasher.hash_episode, [*episodes, *components]))
        self.hashes[f"{source}.routes"] = _sort_hashes(hasher.hash_route(*route) for route in routes)

    def inherit_index(self, parent: "TrainingIndex") -> None:
        """Index all sources of `parent` under "start_from"."""
        for unit in ("episodes", "routes"):
            arrays = [parent._get_hashes(source, unit) for source in SOURCES]
            self.hashes[f"start_from.{unit}"] = np.unique(np.concatenate(arrays))
        if parent.unchecked:
            self.unchecked.append("start_from")

    def find_episodes(self, episodes: Iterable[Episode], hasher: EpisodeHasher) -> list[Episode]:
        """Return those of `episodes` that any source contains."""
        return [
            episode for episode in episodes if self._match_sources("episodes", [hasher.hash_episode(episode)]).any()
        ]

    def count_overlap(self, episodes: Sequence[Episode], hasher: EpisodeHasher) -> dict[str, Any]:
        """Count the `episodes` that were trained on, and those whose route was, in total and by source."""
        matches = {unit: np.zeros((len(episodes), len(SOURCES)), bool) for unit in ("episodes", "routes")}
        for row, episode in enumerate(episodes):
            queries = [hasher.hash_episode(episode)]
            route_prefixes = [
                hasher.hash_route(episode.scan, episode.path[:end]) for end in range(2, len(episode.path))
            ]
            if self._match_sources("routes", route_prefixes).any():
                queries += hasher.hash_prefixes(episode)
            matches["episodes"][row] = self._match_sources("episodes", queries)
            if len(episode.path) > 1:
                matches["routes"][row] = self._match_sources("routes", [hasher.hash_route(episode.scan, episode.path)])
        sources = {
            source: {unit: int(mask[:, column].sum()) for unit, mask in matches.items()}
            for column, source in enumerate(SOURCES)
        }
        totals = {unit: int(mask.any(1).sum()) for unit, mask in matches.items()}
        return totals | {"sources": sources, "unchecked": self.unchecked}

    def write_file(self, path: Path) -> None:
        """Write the index to `path` atomically, with checksums."""
        tensors = {name: torch.from_numpy(array) for name, array in self.hashes.items()}
        write_checkpoint(path, tensors, {"unchecked": self.unchecked})

    def _get_hashes(self, source: str, unit: str) -> Hashes:
        return self.hashes.get(f"{source}.{unit}", np.zeros(0, np.int64))

    def _match_sources(self, unit: str, queries: Sequence[int]) -> Bool[np.ndarray, " source"]:
        """Return whether each source contains any of `queries`."""
        values = np.array(queries, np.int64)
        arrays = (self._get_hashes(source, unit) for source in SOURCES)
        return np.array([(array.searchsorted(values) < array.searchsorted(values, "right")).any() for array in arrays])


def load_training_index(run: RunDirectory, data: DataDirectory) -> TrainingIndex:
    """Read a run's index, or rebuild it from the train split for a run of gsvln 0.4.0 or earlier.

    Args:
        run: The trained run.
        data: A data directory to try if the run's recorded one no longer has its train split.
    """
    path = run.training_index_path
    if not path.exists():
        return _rebuild_index(run, data)
    try:
        hashes = {name: tensor.numpy() for name, tensor in read_checkpoint(path).items()}
        return TrainingIndex(hashes, read_state(path)["unchecked"])
    except UserError as error:
        raise UserError(
            f"{path} cannot be read. Delete it and repeat the run's `gsvln train` command, which writes it again."
        ) from error


def measure_overlap(run: RunDirectory, episodes: Sequence[Episode], data: DataDirectory) -> dict[str, Any]:
    """Count the overlap of `episodes`, whose graphs are in `data`, with the training data of `run`."""
    seen_scans = run.read_metadata().seen_scans
    candidates = [episode for episode in episodes if seen_scans is None or episode.scan in seen_scans]
    index = load_training_index(run, data) if candidates else TrainingIndex()
    overlap = index.count_overlap(candidates, EpisodeHasher(data, InstructionTokenizer(run.text_directory)))
    return overlap | {"in_training_scans": None if seen_scans is None else len(candidates)}


def _rebuild_index(run: RunDirectory, data: DataDirectory) -> TrainingIndex:
    metadata = run.read_metadata()
    index = TrainingIndex()
    directories = [data]
    with suppress(UserError):
        directories.insert(0, run.resolve_paths(PathOverrides())[0])
    for directory in directories:
        with suppress(UserError):
            episodes = load_split(directory, metadata.task, "train")
            if fingerprints.hash_episodes(episodes) == metadata.inputs.episodes["train"]:
                hasher = EpisodeHasher(directory, InstructionTokenizer(run.text_directory))
                index.add_episodes("train", episodes, metadata.task, hasher)
                break
    else:
        index.unchecked.append("train")
    if metadata.inputs.episodes["augment"] != fingerprints.hash_episodes([]):
        index.unchecked.append("augment")
    if metadata.inputs.start_from:
        index.unchecked.append("start_from")
    return index


def _load_components(routes: set[tuple[str, tuple[int, ...]]], data: DataDirectory) -> list[Episode]:
    """Return R2R's training episodes whose path is a prefix or a suffix of one of `routes`."""
    try:
        episodes = load_split(data, TASKS["r2r"], "train", {scan for scan, _ in routes})
    except MissingSplit:
        return []
    r2r_routes = {(episode.scan, episode.path) for episode in episodes}
    parts = ((scan, part) for scan, path in routes for cut in range(len(path)) for part in (path[:cut], path[cut:]))
    components = r2r_routes.intersection(parts)
    return [episode for episode in episodes if (episode.scan, episode.path) in components]


def _hash_bytes(content: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), signed=True)


def _sort_hashes(hashes: Iterable[int]) -> Hashes:
    return np.unique(np.fromiter(hashes, np.int64))
