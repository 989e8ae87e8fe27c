"""The flags that messages suggest must exist. The `gsvln` fixture also checks every message that a test provokes."""

import ast
import re
from pathlib import Path

import pytest

from gsvln.jobs.cli import ALL_COMMANDS, main
from tests.helpers.flags import FLAG, QUOTED, find_unknown_flags, list_flags

ROOT = Path(__file__).parents[2]
PACKAGES = ("shared", "preprocess", "navigator", "jobs")
RUN_COMMANDS = ("eval", "compare", "report", "view")
# The commands that can print the messages of a module or of one of its definitions. Only messages that name a flag
# outside a quoted command need an entry.
PRINTED_BY = {
    **{
        command.__module__.removeprefix("gsvln.").replace(".", "/") + ".py": (name,)
        for name, command in ALL_COMMANDS.items()
    },
    "jobs/cli/command.py": ("train", *RUN_COMMANDS),
    "jobs/cli/config_file.py": tuple(ALL_COMMANDS),
    "jobs/cli/flags.py": tuple(ALL_COMMANDS),
    "jobs/cli/stored_values.py": ("maps", "doctor", "train"),
    "jobs/cluster/connect.py": ("maps", "train", "eval"),
    "jobs/cluster/navigation.py": ("train",),
    "jobs/cluster/submit.py": ("submit",),
    "jobs/demo/pipeline.py": ("demo",),
    "jobs/download.py": ("download",),
    "jobs/scans.py": ("maps", "doctor", "import"),
    "jobs/speak.py": ("speak",),
    "navigator/config.py": ("train",),
    "navigator/config.py:SpeakerConfig": ("speak",),
    "navigator/environment/tasks.py": ("doctor", "train", "score", *RUN_COMMANDS),
    "navigator/evaluation/comparison.py": ("compare",),
    "navigator/evaluation/evaluator.py": RUN_COMMANDS,
    "navigator/evaluation/scoring.py": ("score",),
    "navigator/model/text.py": ("train",),
    "navigator/runs/directory.py": ("train", *RUN_COMMANDS),
    "navigator/runs/recording.py": ("train",),
    "navigator/runs/trust.py": ("train",),
    "navigator/training/job.py": ("train",),
    "navigator/training/resolution.py": ("train",),
    "navigator/training/trainer.py": ("train",),
    "preprocess/config.py": ("maps", "doctor"),
    "preprocess/feature_io/exporter.py": ("export",),
    "preprocess/feature_io/importer.py": ("import",),
    "preprocess/query/text_scorer.py": ("query", "objects", "export", "view", "train", "speak"),
    "preprocess/sources/equirect.py": ("maps", "doctor"),
    "preprocess/sources/poses/check.py": ("maps", "doctor"),
    "shared/data.py": ("maps", "import", "doctor", "train", "score", *RUN_COMMANDS),
    "shared/store/directory.py:find_viewpoint_scan": ("query", "export", "view"),
}
# This module holds the text of the manual, and no message.
REFERENCE_MODULE = "jobs/cli/reference.py"


def iterate_strings(node):
    """Yield the string literals under `node` except docstrings, with "X" for every field of an f-string."""
    if isinstance(node, ast.JoinedStr):
        yield "".join(part.value if isinstance(part, ast.Constant) else "X" for part in node.values)
    elif isinstance(node, ast.Constant) and isinstance(node.value, str):
        yield node.value
    elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
        for child in ast.iter_child_nodes(node):
            yield from iterate_strings(child)


def iterate_flag_messages():
    """Yield the module, the top-level definition's name and the text of every sentence that names a flag."""
    paths = [path for package in PACKAGES for path in (ROOT / package).rglob("*.py")]
    for path in set(paths) - {ROOT / REFERENCE_MODULE}:
        for definition in ast.parse(path.read_text()).body:
            for text in iterate_strings(definition):
                if FLAG.search(text) and len(text.split()) > 3:
                    yield path.relative_to(ROOT).as_posix(), getattr(definition, "name", ""), text


def test_every_flag_in_a_message_exists_on_the_commands_that_print_it():
    messages = list(iterate_flag_messages())
    errors = []
    for module, definition_name, text in messages:
        commands = PRINTED_BY.get(f"{module}:{definition_name}", PRINTED_BY.get(module, ()))
        errors += [f"{module}: {flag} in: {text}" for flag in find_unknown_flags(text, commands)]
        if not commands and FLAG.search(QUOTED.sub("", text)):
            errors.append(f"{module} needs an entry in PRINTED_BY for: {text}")
    assert errors == []
    assert len(messages) > 40


def test_every_module_in_the_table_exists():
    assert [key for key in PRINTED_BY if not (ROOT / key.partition(":")[0]).exists()] == []


def test_a_flag_of_another_command_is_detected():
    message = "Add --rebuild, or run `gsvln maps --rebuild --partial`."
    assert find_unknown_flags(message, ["eval"]) == ["maps --partial", "eval --rebuild"]


@pytest.mark.parametrize("command", ALL_COMMANDS)
def test_the_known_flags_are_those_in_the_help(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    # Only the first column is matched, since descriptions mention flags too.
    help_flags = re.findall(r"^(?:\W )?(?:-h, )?(--[\w.-]+)", capsys.readouterr().out, re.MULTILINE)
    assert set(help_flags) == list_flags(command)


@pytest.mark.parametrize(
    ("command", "flag", "value"),
    [
        ("train", "--train.rate", "nan"),
        ("train", "--train.teacher-weight", "inf"),
        ("train", "--model.feature-noise", "nan"),
        ("train", "--budget.minutes", "nan"),
        ("maps", "--segment.min-quality", "nan"),
    ],
)
def test_a_non_finite_setting_is_refused_before_any_work(gsvln, command, flag, value):
    status, _, messages = gsvln(command, f"{flag}={value}")
    assert status == 1
    assert f"{flag} must be a finite number" in messages


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("train --train.weight-decay=-0.1", "--train.weight-decay must be >= 0, got -0.1."),
        ("train --train.expert-share=2", "--train.expert-share must be in [0, 1], got 2.0."),
        ("train --budget.steps=0", "--budget.steps must be > 0, got 0."),
        ("train --model.heads=3", "a multiple of --model.heads (3), got 128."),
        ("train --model.levels view view", "--model.levels must not repeat an entry, got 'view' 2 times."),
        ("train --model.levels=room", "got 'room'."),
        ("train --model.policy=my_policy", "--model.policy must be an import path"),
        ("train --model.options=depth", "--model.options must have the form key=value, got 'depth'."),
        ("speak --out=a.jsonl --words=5000", "--words must be <= 4000, got 5000."),
        ("maps --clip.crop-size=100", "--clip.crop-size must be a multiple of 32, up to 672, got 100."),
    ],
)
def test_an_invalid_setting_is_reported_with_its_flag_and_value(gsvln, arguments, expected):
    status, _, messages = gsvln(*arguments.split())
    assert status == 1
    assert expected in messages
