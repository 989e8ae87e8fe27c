"""Printed results: comparison tables in every format, and evaluation of custom instructions."""

import csv
import io
import statistics
from contextlib import redirect_stdout

import pytest

from gsvln.jobs.cli import main
from gsvln.shared.files import write_json
from tests.helpers.run_commands import evaluate_run, run_failing, run_successfully


def test_a_table_prints_in_a_locale_without_arrows(run):
    buffer = io.BytesIO()
    with redirect_stdout(io.TextIOWrapper(buffer, "latin-1", write_through=True)):
        assert main(["eval", f"--run={run}"]) == 0
        assert b"Success rate" in buffer.getvalue()


def test_groups_get_means_deviations_and_differences_on_every_split(seeds, gsvln):
    lengths = [evaluate_run(gsvln, seeds / seed, "--split=val_seen")["tl"] for seed in "01"]
    mean = statistics.mean(lengths)
    groups = [f"single={seeds / '0'}", seeds, f"+cmd_&|={seeds}/[01]", f"listed={seeds / '1'},{seeds / '0'}"]
    compare = [gsvln, "compare", *groups, "--split=val_seen,val_unseen"]
    rows = list(csv.DictReader(run_successfully(*compare, "--format=csv", "--metrics=TL").splitlines()))
    assert [row["group"] for row in rows] == ["single", str(seeds), "'+cmd_&|", "listed"] * 2
    for row in rows[1:4]:
        values = [float(row[key]) for key in ("seeds", "mean", "sd", "difference")]
        assert values == pytest.approx([2, mean, statistics.stdev(lengths), (lengths[1] - lengths[0]) / 2])
    assert r"+cmd\_\&\textbar{} $-$ single & " in run_successfully(*compare, "--format=latex")
    assert rf"| +cmd\_\&\| | 2 | {mean:.2f} ±" in run_successfully(*compare, "--format=markdown")
    assert "val_unseen" in run_successfully(*compare)
    assert "twice" in run_failing(gsvln, "compare", f"{seeds},{seeds / '0'}")
    assert "holds no run" in run_failing(gsvln, "compare", seeds, seeds / "2")


def test_two_single_runs_are_printed_in_the_table_format_of_groups(seeds, gsvln):
    lines = run_successfully(gsvln, "compare", f"a={seeds / '0'}", f"b={seeds / '1'}").splitlines()
    assert lines[1].split()[:2] == ["Seeds", "TL"]
    assert lines[4].startswith("b − a")


def test_custom_instructions_are_evaluated_and_replace_no_result(run, houses, gsvln):
    graph = houses.graph("house1")
    start, *_, goal = graph.viewpoints
    episodes_path = run / "val_unseen.json"
    write_json(episodes_path, [{"scan": "house1", "start": start, "instruction": "Go to the bed."}])
    expected_bytes = episodes_path.read_bytes()
    output = run_successfully(gsvln, "eval", "--run", run, "--episodes", episodes_path)
    assert output.splitlines()[-1].split()[:2] == ["1", start]
    assert episodes_path.read_bytes() == expected_bytes
    path = [graph.viewpoints[node] for node in graph.find_shortest_path(0, graph.node(goal))]
    write_json(episodes_path, [{"scan": "house1", "path": path, "instructions": ["Go.", "Walk on."]}])
    result = evaluate_run(gsvln, run, "--episodes", episodes_path)
    assert result["episodes"] == 2
    assert "spl" in result
