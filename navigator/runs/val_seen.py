"""Detects val_seen episodes of any task in training data. The tasks share scans, and R4R concatenates R2R episodes."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from gsvln.navigator.data.annotations import find_split_file
from gsvln.navigator.data.episodes import Episode
from gsvln.navigator.environment.tasks import TASKS, MissingSplit, load_split
from gsvln.shared.data import DataDirectory
from gsvln.shared.errors import UserError

HEADING_TOLERANCE = 1e-3  # radians

Endpoint = tuple[str, int, int]  # scan; index in the path, 0 or -1; node


@dataclass(frozen=True)
class ValSeenFilter:
    """Matches episodes by route and instruction together.

    Neither suffices alone: REVERIE's train split shares instructions with its val_seen, and synthetic instructions
    may describe any route. Where a train split itself repeats a val_seen episode with another heading, as generated
    instructions do, the heading must match too.
    """

    data: DataDirectory
    scans: Collection[str]
    normalize_instruction: Callable[[Episode], bytes]

    @cached_property
    def episodes(self) -> list[tuple[str, Episode]]:
        """The val_seen episodes in `scans`, paired with the names of their datasets."""
        return list(self._load_all_tasks("val_seen"))

    def validate_disjoint(self, episodes: Sequence[Episode], source: str) -> None:
        """Raise UserError if one of `episodes` equals, contains or begins a val_seen episode.

        Args:
            episodes: Training episodes.
            source: Their file or split, for the message.
        """
        for episode in episodes:
            for index in self._find_matches(episode):
                dataset, val_seen_episode = self.episodes[index]
                if _has_same_start_pose(episode, val_seen_episode) or index not in self._repeated_in_train:
                    relation = "is" if episode.path == val_seen_episode.path else "shares its route and text with"
                    raise UserError(
                        f"instruction {episode.id} of {source} {relation} val_seen's {val_seen_episode.id} "
                        f"({dataset}), so val_seen's scores would not count. Remove the val_seen episodes of every "
                        f"task from {source}."
                    )

    def list_exclusive_episodes(self) -> list[Episode]:
        """Return the val_seen episodes that no train split repeats."""
        return [episode for index, (_, episode) in enumerate(self.episodes) if index not in self._repeated_in_train]

    def _find_matches(self, episode: Episode) -> Iterator[int]:
        """Yield the indices of the val_seen episodes that `episode` equals, contains or is contained in."""
        for end in (0, -1):
            for index in self._indices_by_endpoint.get((episode.scan, end, episode.path[end]), ()):
                val_seen_episode = self.episodes[index][1]
                if self._is_part(val_seen_episode, episode) or self._is_part(episode, val_seen_episode):
                    yield index

    def _is_part(self, part: Episode, container: Episode) -> bool:
        """Return whether `part` equals `container`, begins it, or is the second of two episodes that it joins."""
        is_prefix = container.path[: len(part.path)] == part.path
        is_suffix = container.path[-len(part.path) :] == part.path
        # A file may give only a path's endpoints, and the annotated path need not be the shortest.
        has_same_endpoints = (part.path[0], part.path[-1]) == (container.path[0], container.path[-1])
        if not (is_prefix or is_suffix or has_same_endpoints):
            return False
        part_text = self.normalize_instruction(part)
        container_text = self.normalize_instruction(container)
        if not part_text:
            return False
        if has_same_endpoints and part_text == container_text:
            return True
        # Short instructions are formulaic, so a prefix counts only with the same heading, and a suffix only after
        # another complete instruction.
        if (
            is_prefix
            and part.path != container.path
            and container_text.startswith(part_text)
            and _has_same_start_pose(part, container)
        ):
            return True
        return (
            is_suffix
            and container_text.endswith(part_text)
            and (container.scan, container_text.removesuffix(part_text)) in self._annotated_texts
        )

    def _load_all_tasks(self, split: str) -> Iterator[tuple[str, Episode]]:
        for name, task in TASKS.items():
            if name == "r4r" and not find_split_file(self.data, task.dataset, split):
                continue  # It would only concatenate R2R's episodes, which match by themselves.
            with suppress(MissingSplit):
                yield from ((task.dataset, episode) for episode in load_split(self.data, task, split, self.scans))

    @cached_property
    def _indices_by_endpoint(self) -> dict[Endpoint, list[int]]:
        indices = defaultdict(list)
        for index, (_, episode) in enumerate(self.episodes):
            for end in (0, -1):
                indices[episode.scan, end, episode.path[end]].append(index)
        return indices

    @cached_property
    def _train_episodes(self) -> list[Episode]:
        return [episode for _, episode in self._load_all_tasks("train")]

    @cached_property
    def _annotated_texts(self) -> set[tuple[str, bytes]]:
        episodes = [*self._train_episodes, *(episode for _, episode in self.episodes)]
        return {(episode.scan, self.normalize_instruction(episode)) for episode in episodes}

    @cached_property
    def _repeated_in_train(self) -> set[int]:
        return {
            index
            for episode in self._train_episodes
            for index in self._find_matches(episode)
            if not _has_same_start_pose(episode, self.episodes[index][1])
        }


def _has_same_start_pose(first: Episode, second: Episode) -> bool:
    heading_difference = math.remainder(first.heading - second.heading, math.tau)
    return first.path[0] == second.path[0] and abs(heading_difference) < HEADING_TOLERANCE
