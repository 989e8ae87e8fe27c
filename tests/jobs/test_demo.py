"""`gsvln demo`, end to end at a tiny size."""

import subprocess
import sys

import pytest

# Ray must be restricted to loopback before it is imported, so the demo runs in a subprocess.
BRIEF_DEMO = """
import sys
from dataclasses import replace
from gsvln.jobs.cli import main
from gsvln.jobs.demo import pipeline
from gsvln.navigator.config import Budget
from tests.helpers.fakes import LIGHT_CONFIG

pipeline.HOUSE_COUNT = 2
pipeline.MAP_CONFIG = LIGHT_CONFIG
for name, config in pipeline.NAVIGATORS.items():
    pipeline.NAVIGATORS[name] = replace(config, budget=Budget(3), train=replace(config.train, validations=1))
sys.exit(main())
"""


def test_the_demo_generates_data_and_produces_metrics_and_a_report(tmp_path, gsvln, pytestconfig):
    directory = tmp_path / "my demo"
    command = [sys.executable, "-c", BRIEF_DEMO, "demo", "--out", directory]
    demo = subprocess.run(command, capture_output=True, text=True, cwd=pytestconfig.rootpath, check=False)
    assert demo.returncode == 0, demo.stderr
    rows = {tuple(line.split()[:2]): line.split()[2:] for line in demo.stdout.splitlines()[2:11]}
    assert set(rows) == {
        (task, agent) for task in ("R2R", "R4R", "REVERIE") for agent in ("navigator", "random", "stop")
    }
    score_output = gsvln("score", directory / "runs/r2r/val_unseen.json", "--data", directory / "data")[1]
    [success_rate] = [line.split()[1] for line in score_output.splitlines() if line.startswith("SR ")]
    assert float(rows["R2R", "navigator"][0]) == pytest.approx(float(success_rate), abs=0.06)
    assert demo.stdout.endswith(f"{directory}/runs/r2r/report.html\n")
    assert (directory / "runs/r2r/report.html").exists()


def test_the_demo_refuses_a_data_directory_that_it_did_not_generate(tmp_path, gsvln):
    (tmp_path / "data").mkdir()
    assert "is not the demo's" in gsvln("demo", "--out", tmp_path)[2]
