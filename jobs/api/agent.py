"""`gsvln.Agent`: a trained navigator that follows one instruction, or an episode of an `Environment`."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from pathlib import Path

from gsvln.jobs.api import arguments
from gsvln.jobs.api.environment import Environment
from gsvln.navigator.agent import Navigator
from gsvln.navigator.data.episodes import NO_OBJECT, Episode
from gsvln.navigator.environment.observation import Observation
from gsvln.navigator.evaluation.inference import predict_trajectories
from gsvln.navigator.evaluation.interactive import run_interactive_episode
from gsvln.navigator.model.interface import NavigationPolicy
from gsvln.navigator.model.text import InstructionTokenizer
from gsvln.navigator.runs.directory import RunDirectory
from gsvln.shared.data import DataDirectory, PathOverrides
from gsvln.shared.errors import UserError

CACHED_SCANS = 8


@dataclass(frozen=True)
class Route:
    """The result of `Agent.navigate`."""

    viewpoints: list[str]  # every viewpoint that the agent passed, from the start
    object_id: int | None  # the object that a REVERIE agent selected


class Agent:
    """The best checkpoint of a run.

    Args:
        run: The run directory.
        data: The data directory, if it has moved since training.
        maps: The directory of shards, if it has moved since training.
        trust: The import paths (`package.module:Name`) of the run's plugins that may be imported. A run that was
            trained in that directory under this account needs none.
    """

    def __init__(
        self,
        run: str | Path,
        data: str | Path | None = None,
        maps: str | Path | None = None,
        trust: Iterable[str] = (),
    ) -> None:
        self._run = RunDirectory(arguments.parse_path("run", run), trusted=arguments.parse_import_paths("trust", trust))
        self._overrides = PathOverrides(
            data=arguments.parse_optional_path("data", data), maps=arguments.parse_optional_path("maps", maps)
        )
        self._task = self._run.read_metadata().task
        self._tokenizer = InstructionTokenizer(self._run.text_directory)
        self._get_navigator = lru_cache(CACHED_SCANS)(self._load_navigator)
        self._validate_maps_once = cache(self._run.validate_compatible_maps)

    def navigate(self, instruction: str, scan: str, start: str, heading: float = 0.0) -> Route:
        """Follow one instruction. The first call in a scan loads that scan's tokens.

        Args:
            instruction: The instruction, in English.
            scan: The scan id.
            start: The viewpoint at which the agent starts.
            heading: Its initial heading, in radians.
        """
        for name, value in {"instruction": instruction, "scan": scan, "start": start}.items():
            if not (isinstance(value, str) and value.strip()):
                raise arguments.make_argument_error(name, "a non-empty string", value)
        data, _ = self._paths
        graph = data.graph(scan)
        episode = Episode("given", scan, instruction, (graph.node(start),), arguments.parse_angle("heading", heading))
        [trajectory] = predict_trajectories(self._get_navigator(scan), [episode])
        object_id = None if trajectory.object_id == NO_OBJECT else trajectory.object_id
        return Route([graph.viewpoints[node] for node in trajectory.path], object_id)

    def walk(self, env: Environment, obs: Observation) -> None:
        """Run an episode to its end as `gsvln eval` would, from its observations alone.

        Args:
            env: An environment with maps, for the task of this agent.
            obs: The observation that `env.reset` has just returned.
        """
        if env.maps is None:
            raise UserError("Agent.walk needs an environment with maps. Create it with Environment(data, maps).")
        if env.task != self._task:
            raise UserError(
                f"this agent was trained on {self._task.dataset}, but the environment's task is {env.task.dataset}. "
                "Give Environment the run's task."
            )
        if not isinstance(obs, Observation) or obs.done or obs.moves_left != self._task.max_decisions:
            raise arguments.make_argument_error("obs", "an episode's first observation, from env.reset()", obs)
        self._validate_maps_once(env.maps, (obs.scan,))
        run_interactive_episode(self._policy, self._tokenizer, obs, env.step, env.maps, env.max_candidates)

    @cached_property
    def _paths(self) -> tuple[DataDirectory, Path]:
        return self._run.resolve_paths(self._overrides)

    @cached_property
    def _policy(self) -> NavigationPolicy:
        return self._run.load_policy("best").eval()

    def _load_navigator(self, scan: str) -> Navigator:
        data, maps = self._paths
        return self._run.load_navigator("best", [data.graph(scan)], maps)
