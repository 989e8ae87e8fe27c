"""The Makefile passes its variables to the commands."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from gsvln.jobs.cli import ALL_COMMANDS, parse_command
from gsvln.shared.data import PathOverrides


@pytest.fixture
def make(tmp_path):
    """Return a function that runs make, and parses the arguments that reach gsvln through the shell."""
    python = tmp_path / "python"
    python.write_text("#!/usr/bin/env python3\nimport json, sys\nprint(json.dumps(sys.argv[3:]))\n")
    python.chmod(0o755)
    environment = {name: value for name, value in os.environ.items() if name in ("PATH", "HOME")}

    def parse_target(*arguments):
        command = [shutil.which("make"), "-s", f"PY={python}", "READY=", *arguments]
        output = subprocess.check_output(command, cwd=Path(__file__).parents[2], env=environment)
        return parse_command(json.loads(output), ALL_COMMANDS)

    return parse_target


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("~/my  data", Path.home() / "my  data"),
        ("$HOME/vln", Path.home() / "vln"),
        ("$(HOME)/vln", Path.home() / "vln"),
        ("cost$5/a$unset_b", Path("cost$5/a$unset_b")),
        ('it\'s "so" `true`; #&', Path('it\'s "so" `true`; #&')),
    ],
)
def test_variables_reach_the_command_as_paths(make, text, expected):
    variables = [f"{name}={text}" for name in ("DATA", "MAPS", "RUN")]
    maps, train, evaluate = (make(target, *variables) for target in ("maps", "train", "eval"))
    assert {maps.data_paths.data, maps.output_directory} == {expected}
    assert {train.data_paths.data, train.maps, train.run_path} == {expected}
    assert {evaluate.overrides.data, evaluate.overrides.maps, evaluate.run_path} == {expected}


def test_eval_uses_the_paths_of_the_run_by_default(make):
    evaluate = make("eval", "TASK=r4r")
    assert evaluate.run_path == Path("runs/r4r")
    assert evaluate.overrides == PathOverrides()


@pytest.mark.parametrize("target", ["maps", "train", "eval"])
def test_the_defaults_of_make_are_not_passed_as_flags(make, target):
    assert make(target).explicit_keys == set()


def test_train_resumes_with_only_the_run_variable(make, tmp_path):
    project = shutil.copytree(Path(__file__).parents[1] / "released" / "project-0.4.0", tmp_path / "project")
    train = make("train", f"RUN={project / 'run-format-4'}")
    assert train.task == "reverie"
    assert train.data_paths.data == project / "data"
    assert train.maps == project / "maps"
