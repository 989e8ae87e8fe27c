"""The arguments of `gsvln compare`: groups of finished runs that differ only in their seeds."""

import glob
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path

from gsvln.navigator.evaluation.caveats import format_progress
from gsvln.navigator.runs.directory import RunDirectory
from gsvln.navigator.runs.provenance import describe_experiment, describe_progress
from gsvln.shared.data import PathOverrides
from gsvln.shared.errors import UserError, format_truncated_list
from gsvln.shared.files import diff_settings, hash_file

log = logging.getLogger(__name__)

PathExpander = Callable[[str], Path]


@dataclass(frozen=True)
class RunGroup:
    """The seeds of one experiment, with the directories to evaluate them on."""

    name: str
    runs: list[RunDirectory]
    overrides: PathOverrides


def resolve_group(
    argument: str, overrides: PathOverrides, trusted: Sequence[str] = (), expand_path: PathExpander = Path
) -> RunGroup:
    """Find the runs of one argument.

    Args:
        argument: A run, a directory of runs or a pattern, or a comma-separated list of those, after an optional
            `NAME=`. Paths may contain `=`: a name is split off only if the argument matches no run as it is.
        overrides: Overrides of the runs' data and maps.
        trusted: The import paths of the plugins that the user has named.
        expand_path: Converts one location to a path, for example by expanding `~`.
    """
    candidates = [(argument, argument)]
    candidates += [
        (argument[:index], argument[index + 1 :]) for index, character in enumerate(argument) if character == "="
    ]
    # max() returns the first of equal candidates, which is the one with the shortest name.
    name, locations = max(candidates, key=lambda candidate: _count_matching_locations(candidate[1], expand_path))
    directories = []
    for location in _split_locations(locations, expand_path):
        matches = _find_runs(location, expand_path)
        if not matches:
            raise UserError(f"{location or argument} holds no run. Check the path or the pattern in '{argument}'.")
        directories += matches
    if name != argument and locations.startswith(("*", "?", "[")) and any("=" in path.name for path in directories):
        raise UserError(
            f"no run matches the pattern '{argument}'. Check it, or write '{name}=./{locations}' if {name} is the "
            "group's name."
        )
    if len({directory.resolve() for directory in directories}) < len(directories):
        raise UserError(f"{argument} names a run twice, which would count as two seeds. Name it once.")
    return RunGroup(name.rstrip("/"), [RunDirectory(directory, trusted) for directory in directories], overrides)


def validate_group(group: RunGroup, checkpoint: str) -> None:
    """Raise UserError unless the runs are finished, distinct seeds of one experiment.

    Args:
        group: The runs to check.
        checkpoint: The checkpoint that will be evaluated, "best" or "last".
    """
    for run in group.runs:
        progress = describe_progress(run)
        if progress["finished"] is False:
            raise UserError(
                f"{run.path} is unfinished, at {format_progress(progress)}. Repeat its `gsvln train` command to "
                "finish it, or leave it out. `gsvln eval` scores it as it is."
            )
    experiments = {run: describe_experiment(run) for run in group.runs}
    for first, second in combinations(group.runs, 2):
        shared_keys = experiments[first].keys() & experiments[second].keys()
        expected = {key: experiments[first][key] for key in shared_keys}
        actual = {key: experiments[second][key] for key in shared_keys}
        if changes := diff_settings(expected, actual):
            raise UserError(
                f"{first.path} and {second.path} are not seeds of one experiment: from the first to the second, "
                f"{format_truncated_list(changes)}. Give each experiment as its own argument."
            )
    _validate_distinct_seeds(group, checkpoint)
    latest_versions = [run.read_metadata().code[-1] for run in group.runs]
    if len({code["source"] for code in latest_versions if code}) > 1:
        log.warning("The runs of %s were trained by different versions of the code: see their run.json.", group.name)


def _validate_distinct_seeds(group: RunGroup, checkpoint: str) -> None:
    runs_by_seed: dict[tuple[int, str | None], RunDirectory] = {}
    runs_by_weights: dict[str, RunDirectory] = {}
    for run in group.runs:
        metadata = run.read_metadata()
        seed = metadata.config.train.seed
        original = runs_by_weights.setdefault(hash_file(run.find_checkpoint(checkpoint)), run)
        if original != run:
            raise UserError(f"{run.path} is a copy of {original.path}, and would count as another seed. Leave one out.")
        # Runs that start from different checkpoints are independent even with equal seeds.
        original = runs_by_seed.setdefault((seed, metadata.inputs.start_from), run)
        if original != run:
            raise UserError(
                f"{original.path} and {run.path} both have seed {seed}, and would count as two seeds. Leave one "
                "out, or train it again with another `gsvln train --train.seed`."
            )


def _count_matching_locations(locations: str, expand_path: PathExpander) -> int:
    return sum(bool(_find_runs(location, expand_path)) for location in _split_locations(locations, expand_path))


def _split_locations(locations: str, expand_path: PathExpander) -> list[str]:
    return [locations] if _find_runs(locations, expand_path) else locations.split(",")


def _find_runs(location: str, expand_path: PathExpander) -> list[Path]:
    """Return the run at `location`, the runs in that directory, or the runs that match that pattern."""
    if not location:
        return []
    path = expand_path(location)
    if (path / "run.json").exists():
        return [path]
    pattern = Path(glob.escape(str(path)), "*") if path.exists() else path
    matches = glob.glob(str(pattern / "run.json"))  # noqa: PTH207 - Path.glob takes no absolute pattern
    return sorted(Path(match).parent for match in matches)
