"""The demo: generates synthetic houses, and runs the same map, training and evaluation jobs as for Matterport3D."""

import logging
import shlex
from dataclasses import replace
from pathlib import Path

from gsvln.jobs.calibration import embed_words
from gsvln.jobs.cluster.maps import make_ray_executor
from gsvln.jobs.demo.dataset import generate_dataset
from gsvln.jobs.report.run import write_run_report
from gsvln.navigator.config import PRESETS, Budget, NavigatorConfig
from gsvln.navigator.environment.tasks import TASKS, Task, load_split
from gsvln.navigator.evaluation import baselines
from gsvln.navigator.evaluation.evaluator import Evaluator
from gsvln.navigator.evaluation.metrics import Scorer
from gsvln.navigator.evaluation.tables import format_table
from gsvln.navigator.runs.directory import RunDirectory
from gsvln.navigator.training.job import TrainingJob
from gsvln.preprocess.cache_plan.tasks import MapBuildSpec
from gsvln.preprocess.config import ClipConfig, FitConfig, GroupConfig, MapConfig, SeedConfig, SegmentConfig
from gsvln.preprocess.job import build_maps
from gsvln.shared import weights
from gsvln.shared.data import DataDirectory
from gsvln.shared.errors import UserError

log = logging.getLogger(__name__)

HOUSE_COUNT = 4
REPORTED_EPISODE_COUNT = 500
TABLE_METRICS = ("sr", "spl", "ndtw", "sdtw", "rgs")
# Rooms made of plain boxes need far fewer masks and Gaussians than real ones.
MAP_CONFIG = MapConfig(
    SegmentConfig(image_size=224, grid=3, rounds=2, prompts_per_round=8, min_quality=0.4, min_stability=0.6),
    GroupConfig(max_instances=48, min_pixels=16),
    ClipConfig(weights.CLIP_B32, view_size=160, crop_size=128, instances="region"),
    SeedConfig(gaussians=4000),
    FitConfig(face_size=112, steps=8),
)
PRESET = "small"
MODEL_CONFIG = PRESETS[PRESET].model
# At this batch size, Muon on whole matrices would take a third of the step time.
TRAIN_CONFIG = replace(
    PRESETS[PRESET].train,
    pretrain_batch=16,
    finetune_batch=8,
    validations=3,
    validation_episodes=128,
    muon_block_rows=32,
)
# The policy quickly overfits the geometry of three houses, and REVERIE requires exploration instead.
REVERIE_MODEL_CONFIG = replace(MODEL_CONFIG, feature_noise=0.5, geometry_noise=0.5)
REVERIE_TRAIN_CONFIG = replace(TRAIN_CONFIG, rate=1e-3, pretrain_share=0.2, teacher_weight=0.2, expert_share=0)
NAVIGATORS = {
    "r2r": NavigatorConfig(MODEL_CONFIG, TRAIN_CONFIG, Budget(400)),
    "r4r": NavigatorConfig(MODEL_CONFIG, TRAIN_CONFIG, Budget(160)),
    "reverie": NavigatorConfig(REVERIE_MODEL_CONFIG, REVERIE_TRAIN_CONFIG, Budget(400)),
}


def run_demo(output_directory: Path) -> str:
    """Run or resume the demo in `output_directory`, and return the table of metrics with the report's path."""
    log.info("The demo's houses and instructions are synthetic. Its metrics do not predict those on Matterport3D.")
    data = DataDirectory(output_directory / "data")
    maps = output_directory / "maps"
    _ensure_dataset(data.data)
    build_maps(data, data.scan_ids, MapBuildSpec.from_config(MAP_CONFIG), maps, make_ray_executor(maps))

    runs = {task_name: RunDirectory(output_directory / "runs" / task_name) for task_name in NAVIGATORS}
    rows = [["task", "agent", *(name.upper() for name in TABLE_METRICS)]]
    for task_name, config in NAVIGATORS.items():
        start_from = runs["r2r"] if task_name == "r4r" else None
        run = runs[task_name]
        job = TrainingJob(
            data, maps, task_name, run, config, start_from=start_from, preset=PRESET, embed_words=embed_words
        )
        job.run_training()
        rows += _evaluate_with_baselines(run, TASKS[task_name], data)

    report_path = write_run_report(Evaluator.from_run(runs["r2r"]), REPORTED_EPISODE_COUNT)
    view_command = shlex.join(["gsvln", "view", str(maps), "--run", str(report_path.parent)])
    return (
        f"Metrics in the unseen house (synthetic data):\n{format_table(rows)}\n"
        "Each navigator's checkpoint was selected on that house, so its metrics are optimistic.\n"
        f"Explore the maps with `{view_command}`.\nThe report is {report_path}"
    )


def _evaluate_with_baselines(run: RunDirectory, task: Task, data: DataDirectory) -> list[list[str]]:
    """Return the table rows of the run, the random baseline and the stop baseline on val_unseen."""
    episodes = load_split(data, task, "val_unseen")
    scorer = Scorer(data, task)
    results = {
        "navigator": Evaluator.from_run(run).compute_result(),
        "random": scorer.compute_metrics(baselines.predict_random_walks(episodes, data)),
        "stop": scorer.compute_metrics(baselines.predict_stop(episodes)),
    }
    return [
        [task.dataset, agent, *(f"{result[name]:.1f}" if name in result else "" for name in TABLE_METRICS)]
        for agent, result in results.items()
    ]


def _ensure_dataset(data_directory: Path) -> None:
    """Generate the dataset unless it exists. A marker file distinguishes it from a user's data."""
    marker_path = data_directory / "SYNTHETIC"
    if not data_directory.exists():
        temporary_directory = data_directory.with_name(".data.draft")
        generate_dataset(temporary_directory, HOUSE_COUNT)
        (temporary_directory / marker_path.name).write_text("Generated by `gsvln demo`. These are not real houses.\n")
        temporary_directory.rename(data_directory)
    elif not marker_path.exists():
        raise UserError(f"{data_directory} exists and is not the demo's. Choose another directory with --out.")
