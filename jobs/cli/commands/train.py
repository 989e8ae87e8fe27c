"""`gsvln train`: pretraining and fine-tuning of a navigator."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, ClassVar

from gsvln.jobs.cli.command import (
    ClipOverride,
    Command,
    RayAddress,
    TaskName,
    TrustedPlugins,
    validate_count,
    validate_trusted_plugins,
)
from gsvln.jobs.cli.settings import Option, Values
from gsvln.jobs.cli.stored_values import read_run_values
from gsvln.navigator.config import PRESETS, NavigatorConfig, is_import_path
from gsvln.navigator.environment.tasks import TASKS
from gsvln.navigator.plugins import list_import_paths
from gsvln.shared.data import DataDirectory
from gsvln.shared.weights import Weights

if TYPE_CHECKING:
    from gsvln.navigator.training.job import TrainingJob

log = logging.getLogger(__name__)

RUNS_DIRECTORY = Path("runs")


@dataclass(frozen=True, kw_only=True)
class Train(Command):
    """Pretrain and fine-tune a navigator on the maps. To resume a run, --run is enough."""

    PRESETS: ClassVar = PRESETS

    data_paths: DataDirectory = DataDirectory()
    maps: Path = Path("maps")
    """Directory of shards."""
    task: TaskName = "r2r"
    run_path: Annotated[Path | None, Option(key="run")] = None
    """Directory for checkpoints, curves and predictions, by default runs/<task>. If it has a run, that run's settings
    are the defaults."""
    augment: tuple[Path, ...] = ()
    """Files of synthetic instructions to add to the training data."""
    start_from: Path | None = None
    """Initialize from this run's best checkpoint, such as R2R's for R4R, and inherit its model settings. The maps must
    be compatible."""
    clip: ClipOverride = None
    workers: int | None = None
    """Number of data-parallel processes, with one GPU each if there are any. By default one: see docs/clusters.md."""
    address: RayAddress = None
    trust: TrustedPlugins = ()
    preset: Annotated[str | None, Option(choices=tuple(PRESETS))] = "base"
    """Defaults of the model, training and budget settings."""
    config: NavigatorConfig = NavigatorConfig()

    def __post_init__(self) -> None:
        validate_count("--workers", self.workers)
        validate_trusted_plugins(self.trust)

    @classmethod
    def read_stored_values(cls, explicit_values: Values) -> Values:
        run_path = explicit_values.get("run") or RUNS_DIRECTORY / explicit_values.get("task", cls.task)
        return read_run_values(cls, run_path, explicit_values)

    def list_trusted_plugins(self) -> tuple[str, ...]:
        """Return the import paths in --trust, flags and config files, but not those that only a run recorded."""
        names_by_key = {
            "model.policy": (self.config.model.policy or "",),
            "model.levels": self.config.model.levels,
            "train.losses": self.config.train.losses,
        }
        explicit_names = [name for key, names in names_by_key.items() if key in self.explicit_keys for name in names]
        return (*self.trust, *filter(is_import_path, explicit_names))

    def run(self) -> None:
        if self.config.model.options and not list_import_paths(self.config):
            self.reject_settings("model.options", reason="without a custom policy, level or loss")

        from gsvln.jobs.calibration import embed_words
        from gsvln.navigator.runs.directory import RunDirectory
        from gsvln.navigator.training.job import TrainingJob
        from gsvln.shared.row_order import align_data

        # Paths are absolute because Ray workers have another working directory.
        trusted = self.list_trusted_plugins()
        run_path = (self.run_path or RUNS_DIRECTORY / self.task).absolute()
        job = TrainingJob(
            data=align_data(self.data_paths, self.maps).to_absolute(),
            maps=self.maps.absolute(),
            task=self.task,
            run=RunDirectory(run_path, trusted),
            config=self.config,
            augment=[path.absolute() for path in self.augment],
            start_from=RunDirectory(self.start_from.absolute(), trusted) if self.start_from else None,
            clip=self.clip,
            preset=self.preset,
            explicit_keys=self.explicit_keys,
            embed_words=embed_words,
        )
        uses_ray = self.address or (self.workers or 1) > 1
        best_score = job.run_training(self._train_on_ray if uses_ray else None)
        metric = TASKS[self.task].best_by.upper()
        log.info("%s is trained. Its best %s on val_unseen is %.2f.", run_path, metric, best_score)

    def _train_on_ray(self, job: "TrainingJob", text_weights: Weights) -> None:
        from gsvln.jobs.cluster.connect import connect_to_ray

        with connect_to_ray(self.address):
            # Ray is configured by the connection, and must not be imported before it.
            from gsvln.jobs.cluster.navigation import train_distributed

            train_distributed(job, text_weights, self.workers or 1)
