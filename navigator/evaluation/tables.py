"""Formats a comparison of groups of runs as a text, CSV, Markdown or LaTeX table."""

import csv
import io
import re
from collections.abc import Callable, Sequence
from typing import Any

from gsvln.navigator.evaluation.metric_names import METRICS

LEGEND = "Means ± standard deviations over seeds. Differences are paired, with 95% intervals over scans and seeds."
CSV_COLUMNS = (
    "group",
    "seeds",
    "split",
    "metric",
    "mean",
    "sd",
    "difference",
    "low",
    "high",
    "checkpoint",
    "is_selection_split",
    "notes",
)
LATEX_ESCAPES = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "[": "{[}",
    "*": "{*}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
    "↑": r"$\uparrow$",
    "↓": r"$\downarrow$",
    "−": "$-$",
}

Comparison = dict[str, Any]
"""The result of `compare_groups`."""


def format_table(rows: Sequence[Sequence[str]]) -> str:
    """Format `rows` as left-aligned columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def list_split_notes(comparison: Comparison) -> list[str]:
    """Return the notes of `comparison` as single lines, prefixed with the name of their split."""
    return [
        " ".join(f"{split}: {note}".split())
        for split, split_result in comparison["splits"].items()
        for note in split_result["notes"]
    ]


def format_text(comparison: Comparison, metrics: Sequence[str]) -> str:
    """Format the `metrics` of `comparison` for a terminal."""
    return "\n".join([format_table(_build_rows(comparison, metrics)), LEGEND, *list_split_notes(comparison)])


def format_markdown(comparison: Comparison, metrics: Sequence[str]) -> str:
    """Format the `metrics` of `comparison` as a Markdown table, followed by its notes."""
    splits, headings, *rows = _build_rows(comparison, metrics, repeat_splits=True)
    header = [f"{split} {heading}".strip() for split, heading in zip(splits, headings, strict=True)]
    escaped_rows = [[_escape_markdown(cell) for cell in row] for row in (header, *rows)]
    escaped_rows.insert(1, [":--"] + ["--:"] * (len(header) - 1))
    table = "\n".join(f"| {' | '.join(row)} |" for row in escaped_rows)
    return "\n\n".join([table, LEGEND, *map(_escape_markdown, list_split_notes(comparison))])


def format_latex(comparison: Comparison, metrics: Sequence[str]) -> str:
    """Format the `metrics` of `comparison` as a LaTeX tabular, which needs the booktabs package."""
    escapes = str.maketrans(LATEX_ESCAPES)
    rows = _build_rows(comparison, metrics)[1:]
    headings, *body = [" & ".join(cell.translate(escapes) for cell in row) + r" \\" for row in rows]
    labels = [_label_split(comparison, split).translate(escapes) for split in comparison["splits"]]
    split_headings = [rf"\multicolumn{{{len(metrics)}}}{{c}}{{{label}}}" for label in labels]
    group_count = len(comparison["groups"])

    lines = [f"% {note}" for note in (LEGEND, *list_split_notes(comparison))]
    lines.append(rf"\begin{{tabular}}{{lr{'r' * len(metrics) * len(labels)}}}")
    lines += [r"\toprule", " & ".join(["", "", *split_headings]) + r" \\", headings]
    lines += [r"\midrule", *body[:group_count]]
    if group_count > 1:
        lines += [r"\midrule", *body[group_count:]]
    lines += [r"\bottomrule", r"\end{tabular}"]
    return "\n".join(lines)


def format_csv(comparison: Comparison, metrics: Sequence[str]) -> str:
    """Format the `metrics` of `comparison` as CSV, with one row per split, group and metric."""
    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n")
    writer.writerow(CSV_COLUMNS)
    for split, split_result in comparison["splits"].items():
        notes = _escape_formula(" ".join(split_result["notes"]))
        qualifiers = [comparison["checkpoint"], split_result["is_selection_split"], notes]
        for group, scores in zip(comparison["groups"], split_result["scores"], strict=True):
            labels = [_escape_formula(group["name"]), len(group["runs"]), _escape_formula(split)]
            for metric in metrics:
                statistics = [scores[metric].get(key) for key in ("mean", "sd", "difference")]
                interval = scores[metric].get("interval") or [None, None]
                writer.writerow([*labels, metric, *statistics, *interval, *qualifiers])
    return buffer.getvalue().removesuffix("\n")


FORMATS: dict[str, Callable[[Comparison, Sequence[str]], str]] = {
    "text": format_text,
    "csv": format_csv,
    "markdown": format_markdown,
    "latex": format_latex,
}


def _build_rows(comparison: Comparison, metrics: Sequence[str], repeat_splits: bool = False) -> list[list[str]]:
    """Build two header rows, a row of means per group, and a row of differences per group after the first."""
    columns = [(split, metric) for split in comparison["splits"] for metric in metrics]
    split_labels = [
        _label_split(comparison, split) if repeat_splits or metric == metrics[0] else "" for split, metric in columns
    ]
    header_rows = [["", "", *split_labels], ["", "Seeds", *(METRICS[metric].heading for _, metric in columns)]]
    names = [" ".join(group["name"].split()) for group in comparison["groups"]]
    mean_rows = []
    difference_rows = []
    for index, group in enumerate(comparison["groups"]):
        summaries = [comparison["splits"][split]["scores"][index][metric] for split, metric in columns]
        mean_rows.append([names[index], str(len(group["runs"])), *map(_format_mean, summaries)])
        if index > 0:
            difference_rows.append([f"{names[index]} − {names[0]}", "", *map(_format_difference, summaries)])
    return header_rows + mean_rows + difference_rows


def _label_split(comparison: Comparison, split: str) -> str:
    return f"{split} (selected on)" if comparison["splits"][split]["is_selection_split"] else split


def _format_mean(summary: dict[str, Any]) -> str:
    deviation = "" if summary["sd"] is None else f" ± {summary['sd']:.2f}"
    return f"{summary['mean']:.2f}{deviation}"


def _format_difference(summary: dict[str, Any]) -> str:
    interval = "{:+.2f} to {:+.2f}".format(*summary["interval"]) if summary["interval"] else "interval needs two scans"
    return f"{summary['difference']:+.2f} ({interval})".replace("-", "−")


def _escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&$~])", r"\\\1", text)


def _escape_formula(text: str) -> str:
    """Prefix a quote to text that a spreadsheet would run as a formula."""
    return re.sub(r"^(?=[=+\-@\s])", "'", text)
