"""The finished trajectories of a `gsvln.Environment`, grouped into passes so that two agents' results never mix."""

import logging
from collections.abc import Sequence

from gsvln.navigator.evaluation.predictions import Trajectory
from gsvln.shared.errors import UserError, format_truncated_list

log = logging.getLogger(__name__)


class TrajectoryLog:
    """The latest trajectory of every episode in `episode_ids`, and whether it belongs to the current pass."""

    def __init__(self, episode_ids: Sequence[str]) -> None:
        self._episode_ids = tuple(episode_ids)
        self._trajectories: dict[str, Trajectory] = {}
        self._current_pass_ids: set[str] = set()
        self._retryable_id: str | None = None  # The episode that ended last, until another begins or results are read.

    def start_pass(self) -> None:
        """Start a new pass, which excludes the trajectories recorded so far."""
        self._current_pass_ids.clear()

    def start_episode(self, episode_id: str) -> None:
        """Record that `episode_id` begins. Repeating an episode starts a new pass, unless it is an immediate retry."""
        if episode_id in self._current_pass_ids and episode_id != self._retryable_id:
            self.start_pass()
        self._current_pass_ids.discard(episode_id)
        self._retryable_id = None

    def add_trajectory(self, trajectory: Trajectory) -> None:
        """Add a finished `trajectory` to the current pass."""
        episode_id = trajectory.episode.id
        self._trajectories[episode_id] = trajectory
        self._current_pass_ids.add(episode_id)
        self._retryable_id = episode_id

    def collect_trajectories(self, partial: bool, all_passes: bool) -> list[Trajectory]:
        """Return the trajectories of the current pass, or raise `UserError` if some are missing.

        Args:
            partial: Accept a pass in which some episodes have not ended.
            all_passes: Use the latest trajectory of every episode, from any pass.
        """
        self._retryable_id = None
        selected_ids = self._trajectories.keys() if all_passes else self._current_pass_ids
        missing_ids = [episode_id for episode_id in self._episode_ids if episode_id not in selected_ids]
        excluded_count = len(self._trajectories) - len(selected_ids)
        hint = ""
        if excluded_count:
            hint = (
                f"{excluded_count:,} trajectories from earlier passes are excluded, since they may be another agent's. "
                "Give all_passes=True to include them."
            )
        if not selected_ids or (missing_ids and not partial):
            raise UserError(
                f"{len(missing_ids):,} of {len(self._episode_ids):,} episodes have not ended in this pass: "
                f"{format_truncated_list(missing_ids)}. Step them until they are done, or give partial=True for those "
                f"that have ended. {hint}".rstrip()
            )
        if hint:
            log.warning("%s", hint)
        return [trajectory for episode_id, trajectory in self._trajectories.items() if episode_id in selected_ids]
