"""Plots a run's training curves as SVG images."""

import io
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure

from gsvln.jobs.report.page import encode_data_url
from gsvln.navigator.environment.tasks import Task
from gsvln.navigator.evaluation.metric_names import METRICS
from gsvln.navigator.training.metrics_logger import read_scalars

MAX_POINT_COUNT = 300  # A longer curve is averaged into this many bins.


@dataclass(frozen=True)
class CurvePlot:
    """A plot with its title and caption."""

    title: str
    caption: str
    image_url: str


def plot_curves(directory: Path, task: Task, checkpoint_step: int) -> list[CurvePlot]:
    """Plot every loss, the success rate, and the metric that selects the best checkpoint.

    Args:
        directory: The run's TensorBoard logs.
        task: The run's task.
        checkpoint_step: The training step to mark with a dashed line.
    """
    curves = read_scalars(directory)
    plots = [
        _plot_curve(points, f"Loss: {tag.removeprefix('loss/')}", "nats", checkpoint_step)
        for tag, points in curves.items()
        if tag.startswith("loss/")
    ]
    for name in dict.fromkeys(["sr", task.best_by]):
        if points := curves.get(f"val_unseen/{name}"):
            metric = METRICS[name]
            y_label = f"{metric.heading}, {metric.unit}"
            plots.append(_plot_curve(points, f"{metric.name} on val_unseen", y_label, checkpoint_step))
    return plots


def _plot_curve(points: list[tuple[int, float]], title: str, y_label: str, checkpoint_step: int) -> CurvePlot:
    bins = np.array_split(np.array(points), min(len(points), MAX_POINT_COUNT))
    steps, values = np.array([bin_points.mean(0) for bin_points in bins]).T
    buffer = io.BytesIO()
    with rc_context({"svg.fonttype": "none", "font.size": 9, "axes.spines.top": False, "axes.spines.right": False}):
        figure = Figure((3.0, 1.9))
        axes = figure.add_axes((0.2, 0.24, 0.74, 0.7), xlabel="step", ylabel=y_label)
        axes.plot(steps, values, ".-" if len(steps) < 30 else "-", color="#1565c0", linewidth=1.2)
        axes.axvline(checkpoint_step, color="#c62828", linestyle="--", linewidth=1)
        axes.set_xlim(left=0)
        axes.locator_params(axis="x", nbins=4, integer=True)
        figure.savefig(buffer, format="svg", metadata={"Date": None})
    caption = f"initial {values[0]:.3g}, final {values[-1]:.3g}"
    return CurvePlot(title, caption, encode_data_url("image/svg+xml", buffer.getvalue()))
