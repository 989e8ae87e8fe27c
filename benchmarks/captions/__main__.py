"""Writes the proxy shards once, then runs `gsvln train` and `gsvln eval`. Other flags are passed to `gsvln train`."""

import argparse
from pathlib import Path

from benchmarks.captions.runs import train_and_evaluate
from benchmarks.captions.shards import write_caption_maps
from benchmarks.timing import format_markdown_table
from gsvln.jobs.paths import expand_user_path
from gsvln.navigator.environment.tasks import TASKS, Task, load_split
from gsvln.navigator.evaluation import baselines
from gsvln.navigator.evaluation.metrics import Scorer
from gsvln.navigator.evaluation.predictions import read_predictions
from gsvln.shared.data import DataDirectory


def print_scores(data: DataDirectory, task: Task, predictions_path: Path) -> None:
    """Print the val_unseen metrics of `predictions_path` beside those of the baselines."""
    episodes = load_split(data, task, "val_unseen")
    scorer = Scorer(data, task)
    predictions = read_predictions(predictions_path, episodes, data, task)
    agent_trajectories = {
        "navigator": predictions,
        "random": baselines.predict_random_walks(episodes, data),
        "stop": baselines.predict_stop(episodes),
    }
    if scorer.visibility:
        random_objects = baselines.sample_random_objects(predictions, data, scorer.visibility)
        agent_trajectories["navigator, with a random object"] = random_objects
        print("Grounding has oracle input: an object's feature is the embedding of its name.")
    columns = {
        agent: {metric: values.mean() for metric, values in scorer.score_episodes(trajectories).items()}
        for agent, trajectories in agent_trajectories.items()
    }
    print(format_markdown_table(columns))


def main() -> None:
    """Run the benchmark that the command line describes."""
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    path_flags = {
        "--data": "directory with connectivity/, annotations/, captions/ and objects/",
        "--out": "the run directory",
        "--maps": "directory for the proxy shards",
    }
    for flag, help_text in path_flags.items():
        parser.add_argument(flag, type=expand_user_path, required=True, help=help_text)
    parser.add_argument("--minutes", type=float, default=15, help="the training budget")
    parser.add_argument("--task", choices=TASKS, default="r2r")
    arguments, train_flags = parser.parse_known_args()

    data = DataDirectory(arguments.data)
    write_caption_maps(data, arguments.maps)
    train_and_evaluate(arguments.data, arguments.maps, arguments.out, arguments.task, arguments.minutes, train_flags)
    print_scores(data, TASKS[arguments.task], arguments.out / "val_unseen.json")


if __name__ == "__main__":
    main()
