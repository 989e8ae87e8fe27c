"""`gsvln report`: an HTML page about a run or about maps."""

from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Annotated

from gsvln.jobs.cli.command import Command, TrustedPlugins, validate_count, validate_trusted_plugins
from gsvln.jobs.cli.settings import Option
from gsvln.jobs.report.destination import write_report_file
from gsvln.shared.data import PathOverrides
from gsvln.shared.errors import UserError
from gsvln.shared.files import validate_writable

RUN_ONLY_KEYS = ("split", "episodes", "episode", "annotations_dir", "maps", "trust")


@dataclass(frozen=True, kw_only=True)
class Report(Command):
    """Write a self-contained HTML page about a run or about a directory of shards."""

    directory: Annotated[Path, Option(key="folder", positional=True)]
    """A run, or a directory of shards."""
    output_file: Annotated[Path | None, Option(key="out")] = None
    """By default report.html in that directory or, for another split or other data, report.<suffix>.html."""
    split: str = "val_unseen"
    """Split to evaluate the run on."""
    episodes: int = 2400
    """Maximum number of episodes in the episode browser. The metrics cover all episodes."""
    episode: Annotated[str | None, Option(comma_separated=True)] = None
    """Comma-separated ids of episodes to include in the browser, with an image at every step."""
    overrides: PathOverrides = PathOverrides()
    trust: TrustedPlugins = ()

    def __post_init__(self) -> None:
        validate_count("--episodes", self.episodes)
        validate_trusted_plugins(self.trust)
        if self.output_file and self.output_file.suffix not in (".html", ".htm"):
            raise UserError(f"--out must end in .html, got {self.output_file}.")

    def run(self) -> None:
        if self.output_file or self.directory.is_dir():
            output_directory = self.output_file.parent if self.output_file else self.directory
            validate_writable(output_directory, "Name a file for the report with --out.")
        if self.output_file is None:
            print(self._write_page(None))
            return
        input_paths = [path and str(path.resolve()) for path in (self.directory, *astuple(self.overrides))]
        with write_report_file(self.output_file, [self.split, *input_paths]) as temporary_path:
            self._write_page(temporary_path)
        print(self.output_file)

    def _write_page(self, path: Path | None) -> Path:
        """Write the report to `path`, or else to its default path, and return the path written."""
        if (self.directory / "run.json").exists():
            from gsvln.jobs.report.run import write_run_report
            from gsvln.navigator.evaluation.evaluator import Evaluator
            from gsvln.navigator.runs.directory import RunDirectory

            run = RunDirectory(self.directory, self.trust)
            evaluator = Evaluator.from_run(run, self.split, overrides=self.overrides)
            episode_ids = [name.strip() for name in (self.episode or "").split(",") if name.strip()]
            return write_run_report(evaluator, self.episodes, path, episode_ids)
        from gsvln.jobs.report.maps import write_maps_report

        self.reject_settings(*RUN_ONLY_KEYS, reason=f"on {self.directory}, which has no run.json")
        path = path or self.directory / "report.html"
        write_maps_report(self.directory, path, self.overrides)
        return path
