"""What an agent in a `gsvln.Environment` observes at its current viewpoint."""

from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from gsvln.shared.records import Objects, Tokens


class Candidate(NamedTuple):
    """A neighbour of the current viewpoint."""

    viewpoint: str
    turn: float  # relative to the agent's heading, in radians to the right
    elevation: float
    distance_m: float
    view: int  # the nearest of the 36 views
    offset_m: tuple[float, float, float]  # in world axes
    visited: bool


class ViewpointReader(Protocol):
    """The source of an observation's lazy fields. Its pickle must be small, since every observation includes it."""

    def read_tokens(self, scan: str, viewpoint: str) -> Tokens:
        """Read the tokens of `viewpoint` in `scan`."""

    def read_objects(self, scan: str, viewpoint: str) -> Objects | None:
        """Read REVERIE's objects at `viewpoint` in `scan`, or return None for another task."""

    def describe_observation(self, observation: "Observation") -> str:
        """Describe the objects and candidates of `observation` in English."""


@dataclass(frozen=True)
class Observation:
    """The agent's pose and candidates. `tokens`, `objects` and `description` are loaded on first access."""

    instruction: str | list[int]  # BERT's token ids, if the split has no text
    scan: str
    viewpoint: str
    heading: float  # in radians, a multiple of 30° in [0, 2π)
    position_m: tuple[float, ...]  # relative to the start, in world axes
    candidates: list[Candidate]
    moves_left: int
    done: bool
    _reader: ViewpointReader = field(repr=False, compare=False)

    @property
    def tokens(self) -> Tokens:
        """Return the tokens of this viewpoint's map."""
        return self._reader.read_tokens(self.scan, self.viewpoint)

    @property
    def objects(self) -> Objects | None:
        """Return the objects that a REVERIE agent can select here, or None for another task."""
        return self._reader.read_objects(self.scan, self.viewpoint)

    @property
    def description(self) -> str:
        """Return a description of the visible objects and the candidates, for a language model."""
        return self._reader.describe_observation(self)
