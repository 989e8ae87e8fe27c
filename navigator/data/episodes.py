"""The episode type that all tasks share."""

from array import array
from collections.abc import Iterable
from dataclasses import dataclass

NO_OBJECT = -1


@dataclass(frozen=True, slots=True)
class Episode:
    """One instruction, with its start pose and ground truth."""

    id: str
    scan: str
    instruction: "str | array[int]"  # the text, or BERT's token ids if the file has no text
    path: tuple[int, ...]  # the ground-truth path, as nodes of the scan's graph; in a test split, only the start
    heading: float  # the initial heading, in radians
    target: int | None = None  # the id of REVERIE's target object


def has_ground_truth(episodes: Iterable[Episode]) -> bool:
    """Return whether `episodes` have ground-truth paths, which a test split lacks."""
    return any(len(episode.path) > 1 for episode in episodes)
