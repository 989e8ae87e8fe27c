"""Formats the results of commands for standard output, as JSON or as text tables."""

import json
from collections.abc import Callable
from typing import Any

from gsvln.navigator.evaluation.caveats import list_caveats
from gsvln.navigator.evaluation.metric_names import METRICS
from gsvln.navigator.evaluation.tables import format_table
from gsvln.shared.errors import format_truncated_list

NOT_MEASURED = "not measured"


def print_result(result: Any, as_json: bool, format_text: Callable[[Any], str]) -> None:
    """Print `result` as JSON if `as_json`, and otherwise as `format_text` formats it."""
    print(json.dumps(result, indent=2) if as_json else format_text(result))


def format_summary(summary: dict[str, Any]) -> str:
    """Format the `summary` of `gsvln info`, with one statistic per line."""
    return format_table([(name, _format_statistic(value)) for name, value in summary.items()])


def format_matches(matches: list[dict[str, Any]]) -> str:
    """Format the `matches` of `gsvln query`, with a notice if none is a good match."""
    rows = [["score", "scan", "viewpoint", "instance", "x y z (m)", "range (m)", "confidence", "object", "name"]]
    for match in matches:
        rows.append(
            [
                f"{match['score']:.3f}",
                match["scan"],
                match["viewpoint"],
                str(match["instance"]),
                _format_point(match["position"]),
                NOT_MEASURED if match["range_m"] is None else f"{match['range_m']:.2f}",
                f"{match['confidence']:.2f}",
                "-" if match["object"] is None else str(match["object"]),
                match["name"],
            ]
        )
    table = format_table(rows)
    return table if any(match["good"] for match in matches) else f"No good match. The nearest are:\n{table}"


def format_objects(objects: list[dict[str, Any]]) -> str:
    """Format the `objects` of `gsvln objects`."""
    rows = [["object", "status", "name", "confidence", "from x y z (m)", "to x y z (m)", "seen from"]]
    for scan_object in objects:
        viewpoints = scan_object["viewpoints"]
        rows.append(
            [
                str(scan_object["id"]),
                scan_object["status"],
                scan_object["name"],
                f"{scan_object['confidence']:.2f}",
                _format_point(scan_object["low_m"]),
                _format_point(scan_object["high_m"]),
                f"{len(viewpoints)}: {format_truncated_list(viewpoints)}",
            ]
        )
    return format_table(rows)


def format_metrics(result: dict[str, Any]) -> str:
    """Format the `result` of `gsvln eval` or `gsvln score`: metrics, confidence intervals and caveats."""
    rows = [("episodes", str(result["episodes"]), "", "95% interval" if "intervals" in result else "", "")]
    for name, (low, high) in result.get("intervals", {}).items():
        metric = METRICS[name]
        description = f"{metric.name}: {metric.better} is better" if metric.better else metric.name
        rows.append((metric.short, f"{result[name]:.2f}", metric.unit, f"{low:.2f} to {high:.2f}", description))
    lines = [format_table(rows)]
    if "selection" in result:
        lines += list_caveats(result)
    if "predictions" in result:
        lines.append(f"Trained with {result['synthetic_instructions'] or 'no'} synthetic instructions mixed in.")
        lines.append(f"Leaderboard file: {result['predictions']}")
    return "\n".join(lines)


def format_trajectories(predictions: list[dict[str, Any]]) -> str:
    """Format leaderboard `predictions` as one list of viewpoints per episode."""
    rows = [("episode", "trajectory", "object" if "predObjId" in predictions[0] else "")]
    # Shorter ids come first, which orders numeric ids numerically.
    for prediction in sorted(predictions, key=lambda entry: (len(entry["instr_id"]), entry["instr_id"])):
        viewpoints = " ".join(step[0] for step in prediction["trajectory"])
        rows.append((prediction["instr_id"], viewpoints, str(prediction.get("predObjId", ""))))
    return format_table(rows)


def _format_statistic(value: Any) -> str:
    if value is None:
        return "-"
    if isinstance(value, list):
        return ",".join(value) or "-"
    return f"{round(value, 4):,}" if isinstance(value, int | float) else value


def _format_point(point_m: list[float] | None) -> str:
    return " ".join(f"{coordinate:.2f}" for coordinate in point_m) if point_m else NOT_MEASURED
