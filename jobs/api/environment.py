"""`gsvln.Environment`: a step-by-step interface to a split, in which any agent observes no more than ours does."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, SupportsIndex

from gsvln.jobs.api import arguments
from gsvln.jobs.api.observation import ObservationLoader
from gsvln.navigator.data.episodes import Episode, has_ground_truth
from gsvln.navigator.environment.episode_simulator import EpisodeSimulator
from gsvln.navigator.environment.graph import NumpyNavGraph
from gsvln.navigator.environment.observation import Observation
from gsvln.navigator.environment.tasks import TASKS, load_episodes, load_split
from gsvln.navigator.evaluation.metrics import Scorer
from gsvln.navigator.evaluation.predictions import Trajectory, write_predictions
from gsvln.navigator.evaluation.trajectory_log import TrajectoryLog
from gsvln.shared.data import DataDirectory
from gsvln.shared.errors import UserError, format_truncated_list
from gsvln.shared.graphs import compute_max_degree
from gsvln.shared.row_order import align_data


class Environment:
    """The episodes of a split, run one at a time in the simulator that training and evaluation use.

    An environment can be pickled, also during an episode. A call that raises `UserError` leaves it unchanged.

    Args:
        data: The data directory, with the graphs and annotations.
        maps: The directory of shards. Without it, observations have no tokens.
        task: "r2r", "r4r" or "reverie".
        split: The name of a split, or a .json or .jsonl file of custom episodes.
        answers: Whether `reference` and `get_teacher_action` may reveal the ground truth, for training.
        clip: The text encoder for descriptions, if it is not at the location that the shards record.

    Attributes:
        ids: The episode ids. REVERIE's contain the target's object id, so never show them to an agent.
        max_candidates: The maximum number of candidates of a viewpoint in the split's scans.
    """

    def __init__(
        self,
        data: str | Path,
        maps: str | Path | None = None,
        task: str = "r2r",
        split: str | Path = "val_unseen",
        *,
        answers: bool = False,
        clip: str | None = None,
    ) -> None:
        if not (isinstance(task, str) and task in TASKS):
            raise arguments.make_argument_error("task", f"one of {', '.join(TASKS)}", task)
        if not isinstance(clip, str | Path | None):
            raise arguments.make_argument_error("clip", "the name or path of a model", clip)
        self.task = TASKS[task]
        self.maps = arguments.parse_optional_path("maps", maps)
        self._reveals_answers = arguments.parse_flag("answers", answers)
        self._data = DataDirectory(arguments.parse_path("data", data))
        if self.maps:
            self._data = align_data(self._data, self.maps)

        episodes = self._load_episodes(split)
        self._episodes = {episode.id: episode for episode in episodes}
        self._has_ground_truth = has_ground_truth(episodes)
        self.ids = list(self._episodes)
        graphs = [self._data.graph(scan) for scan in sorted({episode.scan for episode in episodes})]
        self.max_candidates = compute_max_degree(graphs)
        self._loader = ObservationLoader.from_graphs(self._data, graphs, self.maps, self.task, clip and str(clip))
        self._nav_graphs: dict[str, NumpyNavGraph] = {}
        self._log = TrajectoryLog(self.ids)
        self._simulator: EpisodeSimulator | None = None

    def __len__(self) -> int:
        return len(self.ids)

    def __iter__(self) -> Iterator[Observation]:
        """Start a new pass, and begin every episode in turn."""
        self.start_pass()
        yield from map(self.reset, self.ids)

    def start_pass(self) -> None:
        """Start a new pass over the split: `scores` and `write` exclude the trajectories that have ended so far."""
        self._log.start_pass()
        self._simulator = None

    def reset(self, episode: str | SupportsIndex = 0) -> Observation:
        """Begin an episode, and discard a trajectory that has not ended.

        Repeating an episode of the current pass starts a new pass, since another agent may be acting. The exception
        is an immediate retry of the episode that ended last.

        Args:
            episode: An episode id, or an index into `ids`.

        Returns:
            The first observation.
        """
        if not isinstance(episode, str):
            episode = self.ids[arguments.parse_episode_index(episode, len(self))]
        if episode not in self._episodes:
            raise UserError(f"this split has no episode {episode!r}. Its ids are {format_truncated_list(self.ids)}.")
        scan = self._episodes[episode].scan
        if scan not in self._nav_graphs:
            self._nav_graphs[scan] = NumpyNavGraph(self._data.graph(scan))
        self._log.start_episode(episode)
        self._simulator = EpisodeSimulator(self._episodes[episode], self._nav_graphs[scan], self.task)
        return self._simulator.build_observation(self._loader, done=False)

    def step(self, action: str | Sequence[str] | None, object_id: SupportsIndex | None = None) -> Observation:
        """Move or stop. When no moves are left, any action stops.

        Args:
            action: The viewpoint of a candidate of this step or an earlier step, which is reached along the shortest
                known path; a list of viewpoints to pass through; or None to stop.
            object_id: The object that a REVERIE agent selects. It counts when the agent stops.

        Returns:
            The next observation, which is `done` if the agent has stopped.
        """
        simulator = self._get_simulator()
        action = arguments.parse_action(action)
        selected_object_id = arguments.parse_object_id(object_id)
        if action is None or not simulator.moves_left:
            self._log.add_trajectory(Trajectory(simulator.episode, tuple(simulator.path), selected_object_id))
            self._simulator = None
            return simulator.build_observation(self._loader, done=True)
        if isinstance(action, str):
            simulator.move_to(action)
        else:
            simulator.follow_route(action)
        return simulator.build_observation(self._loader, done=False)

    def reference(self) -> tuple[list[str], int | None]:
        """Return the current episode's ground-truth path and REVERIE's target object id. Needs `answers=True`."""
        self._validate_answers_revealed()
        episode = self._get_simulator().episode
        viewpoints = self._data.graph(episode.scan).viewpoints
        return [viewpoints[node] for node in episode.path], episode.target

    def get_teacher_action(self) -> str | None:
        """Return the action of the expert that supervises our DAgger training, for `step`. Needs `answers=True`.

        Returns:
            None to stop, or else a viewpoint, which may be a candidate of an earlier step. On R2R and REVERIE it is
            DUET's: the unvisited viewpoint with the shortest detour to the goal. On R4R it is the next viewpoint of
            the ground-truth path.
        """
        self._validate_answers_revealed()
        if not self._has_ground_truth:
            raise UserError("this split has no ground-truth paths, so it has no teacher. Use a training split.")
        return self._get_simulator().get_teacher_action()

    def scores(self, partial: bool = False, *, all_passes: bool = False) -> dict[str, Any]:
        """Return the metrics of the current pass, as `gsvln score --json` gives them.

        Args:
            partial: Accept a pass in which some episodes have not ended.
            all_passes: Use the latest trajectory of every episode from any pass, as after retries by one agent.
        """
        trajectories = self._collect_trajectories(partial, all_passes)
        if not self._has_ground_truth:
            raise UserError("this split has no ground-truth paths to score. Call write(), and submit that file.")
        return self._scorer.compute_metrics(trajectories)

    def write(self, path: str | Path, partial: bool = False, *, all_passes: bool = False) -> None:
        """Write the leaderboard file of the current pass to `path`. The other arguments are those of `scores`."""
        output_path = arguments.parse_path("path", path)
        if output_path.is_dir():
            raise UserError(f"path must name a file, but {output_path} is a directory.")
        write_predictions(output_path, self._collect_trajectories(partial, all_passes), self._data, self.task)

    @cached_property
    def _scorer(self) -> Scorer:
        scorer = Scorer(self._data, self.task)
        scorer.validate_episodes(list(self._episodes.values()))
        return scorer

    def _load_episodes(self, split: str | Path) -> list[Episode]:
        path = arguments.parse_path("split", split)
        if path.suffix.lower() not in (".json", ".jsonl"):
            return load_split(self._data, self.task, str(split))
        if not path.is_file():
            raise UserError(f"the episode file {path} does not exist. Give a split's name, or an existing file.")
        return load_episodes(path, self._data, self.task)

    def _get_simulator(self) -> EpisodeSimulator:
        if self._simulator is None:
            raise UserError("no episode is running. Begin one with reset().")
        return self._simulator

    def _validate_answers_revealed(self) -> None:
        if not self._reveals_answers:
            raise UserError("the ground truth is hidden. To train on it, create Environment(…, answers=True).")

    def _collect_trajectories(self, partial: bool, all_passes: bool) -> list[Trajectory]:
        return self._log.collect_trajectories(
            arguments.parse_flag("partial", partial), arguments.parse_flag("all_passes", all_passes)
        )
