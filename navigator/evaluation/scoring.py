"""`gsvln score`: validate a prediction file, compute its metrics, and check it against the leaderboard format."""

import logging
from pathlib import Path
from typing import Any

from gsvln.navigator.data.episodes import has_ground_truth
from gsvln.navigator.environment.tasks import Task, load_split
from gsvln.navigator.evaluation.metrics import Scorer
from gsvln.navigator.evaluation.predictions import (
    describe_submission,
    find_format_violations,
    find_missing_ids,
    read_predictions,
    write_predictions,
)
from gsvln.shared.data import DataDirectory
from gsvln.shared.errors import UserError
from gsvln.shared.files import write_new_file

log = logging.getLogger(__name__)


def score_predictions(
    file: Path, data: DataDirectory, task: Task, split: str, partial: bool, output_path: Path | None
) -> dict[str, Any]:
    """Validate predictions, and return their metrics if the split has ground truth.

    Args:
        file: A prediction file, or a directory of them.
        data: The data directory with the graphs and annotations.
        task: The task that was predicted.
        split: The name of the split that was predicted.
        partial: Whether episodes may be missing.
        output_path: A new file to write the same trajectories to, in the leaderboard's form.
    """
    if output_path and output_path.exists():
        raise UserError(f"{output_path} exists. Choose another --out.")
    episodes = load_split(data, task, split)
    trajectories = read_predictions(file, episodes, data, task, partial)
    result = {"episodes": len(trajectories)}
    is_labelled = has_ground_truth(episodes)
    if is_labelled:
        scorer = Scorer(data, task)
        scorer.validate_version(episodes)
        scorer.validate_episodes([trajectory.episode for trajectory in trajectories])
        result = scorer.compute_metrics(trajectories)
    if output_path:
        with write_new_file(output_path) as temporary_path:
            write_predictions(temporary_path, trajectories, data, task)
        log.info("Wrote %s in the leaderboard's form.", output_path)
    elif violations := find_format_violations(file, task):
        message = (
            f"{file} is not in the leaderboard's form, and would be rejected there or scored as zero: "
            f"{'; '.join(violations)}. Add --out NEW.json to write that form."
        )
        if not is_labelled:
            raise UserError(message)
        log.warning("%s", message)
    if not is_labelled:
        missing_ids = find_missing_ids(trajectories, episodes, task)
        if missing_ids:
            raise UserError(f"{file} lacks {len(missing_ids)} episodes, and the leaderboard needs them all.")
        submission_hint = describe_submission(output_path or file, task)
        log.info("%s has no ground truth, so it is not scored. %s", split, submission_hint)
    return result
