"""The layers of settings: preset, stored settings, config files and flags. No test here trains or builds anything."""

import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from gsvln.jobs.cli import ALL_COMMANDS, parse_command
from gsvln.jobs.cli.reference import render_reference
from gsvln.jobs.cli.settings import get_settings
from gsvln.navigator.config import PRESETS, Budget, ModelConfig
from gsvln.navigator.runs.metadata import read_metadata
from gsvln.preprocess.config import MapConfig
from gsvln.shared.errors import UserError
from tests.helpers.fakes import update_json

ROOT = Path(__file__).parents[2]


def parse_arguments(*arguments):
    return parse_command([str(argument) for argument in arguments], ALL_COMMANDS)


@pytest.fixture(autouse=True)
def use_empty_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_config(text, name="settings.toml"):
    """Write a config file to the working directory, and return the flag that names it."""
    Path(name).write_text(text, "utf-8")
    return f"--config={name}"


@pytest.fixture
def project(tmp_path):
    return shutil.copytree(ROOT / "tests" / "released" / "project-0.4.0", tmp_path / "project")


@pytest.fixture
def released_run(project):
    return project / "run-format-4"


def test_a_config_file_equals_its_flags_and_flags_override_it():
    config = write_config(
        '\ufeffpreset = "paper"\nrun = "a b"\n[model]\nlevels = []\nmatch_words = true\nalign-words = false\n'
        "[train]\nseed = 3\nrate = 1e-4\n"
    )
    flags = "--preset=paper --model.levels --model.match-words --train.seed=4 --train.rate=0.0001"
    assert parse_arguments("train", "--train.seed", 4, config) == parse_arguments("train", *flags.split(), "--run=a b")


def test_config_files_apply_in_order_over_the_preset():
    first = write_config('preset = "paper"\nmodel.levels = []\ntrain.seed = 1', "first.toml")
    second = write_config('preset = "small"\ntrain.seed = 2', "second.toml")
    command = parse_arguments("train", first, second)
    small = PRESETS["small"]
    assert command.config == replace(small, model=ModelConfig(levels=()), train=replace(small.train, seed=2))
    assert command.explicit_keys == {"preset", "model.levels", "train.seed"}
    assert parse_arguments("train", second, first).config.train.seed == 1


@pytest.mark.parametrize(
    ("text", "flags"),
    [
        ("train.seed = 5", ["--train.seed", "0"]),
        ("train.weight_decay = 0.1", ["--train.weight_decay=0.4"]),
        ("budget.minutes = 5", ["--budget.minutes", "None"]),
        ("model.match_words = false", ["--model.match-words"]),
        ("model.no-match-words = true", ["--model.match-words"]),
        ("model.levels = []", ["--model.levels", "surroundings"]),
    ],
)
def test_a_flag_that_equals_its_default_overrides_a_file(text, flags):
    config = write_config(text)
    assert parse_arguments("train", config).config != PRESETS["base"]
    assert parse_arguments("train", config, *flags).config == PRESETS["base"]


@pytest.mark.parametrize(
    ("text", "arguments"),
    [
        ('maps = "m"', ["a sofa"]),
        ('text = "a sofa"', ["m"]),
        ('maps = "m"\ntext = "a sofa"', []),
        ('maps = "other"', ["m", "--top", "5", "a sofa"]),
        ('maps = "other"\ntext = "a bed"\njson = true', ["m", "a sofa", "--no-json"]),
    ],
)
def test_positional_arguments_are_merged_by_name(text, arguments):
    assert parse_arguments("query", write_config(text), *arguments) == parse_arguments("query", "m", "a sofa")


def test_an_ambiguous_or_missing_positional_argument_is_an_error():
    with pytest.raises(UserError, match="ambiguous"):
        parse_arguments("query", write_config('maps = "m"\ntext = "a sofa"'), "a bed")
    with pytest.raises(UserError, match="TEXT is required"):
        parse_arguments("query", "m")


def test_runs_on_the_command_line_replace_those_of_a_file():
    config = write_config('runs = ["a", "b"]')
    assert parse_arguments("compare", config).runs == ("a", "b")
    assert parse_arguments("compare", "c", "d", config).runs == ("c", "d")


@pytest.mark.parametrize(
    ("arguments", "text", "flag"),
    [
        (["compare", "a"], 'split = ["val_seen", "val_unseen"]', "--split=val_seen,val_unseen"),
        (["compare", "a"], 'metrics = ["sr", "spl"]', "--metrics=sr,spl"),
        (["eval"], 'split = ["val_seen"]', "--split=val_seen"),
        (["maps"], 'scans = ["a", "b"]', "--scans=a,b"),
        (["report", "a"], 'episode = ["1_0", 7]', "--episode=1_0,7"),
        (["train"], 'augment = "~/a.jsonl"', "--augment=~/a.jsonl"),
        (["train"], "budget.steps = 1e4", "--budget.steps=10000"),
        (["train"], "[model.options]\ndepth = 3", "--model.options=depth=3"),
        (["export", "m"], 'out = "-a.ply"', "--out=-a.ply"),
    ],
)
def test_a_toml_value_equals_its_flag(arguments, text, flag):
    assert parse_arguments(*arguments, write_config(text)) == parse_arguments(*arguments, flag)


def test_model_options_keep_their_types():
    config = write_config('[model.options]\ndepth = 3\ncausal = true\nname = "7"\nsizes = [1, 2]')
    expected = {"depth": 3, "causal": True, "name": "7", "sizes": [1, 2]}
    assert parse_arguments("train", config).config.model.option_values == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("seed = = 3", "is not TOML"),
        ("sead = 3", "sead is not a setting"),
        ("seed = 3", "Did you mean train.seed?"),
        ("train.seed = 1.5", "train.seed must be an integer, got 1.5."),
        ("train.seed = true", "train.seed must be an integer, got true."),
        ("train.seed = [1, 2]", "train.seed must be an integer, got [1, 2]."),
        ('train.rate = "high"', 'train.rate must be a number, got "high".'),
        ("model.match_words = 0", "model.match_words must be true or false, got 0."),
        ('task = "rxr"', "task must be one of r2r, r4r, reverie"),
        ("model.match_words = true\nmodel.match-words = false", "model.match_words is set twice"),
        ("train.weight_decay = -0.1", "--train.weight-decay must be >= 0, got -0.1."),
    ],
)
def test_an_error_in_a_config_file_names_the_file_and_the_key(text, expected):
    with pytest.raises(UserError, match=r"settings\.toml") as error:
        parse_arguments("train", write_config(text))
    assert expected in str(error.value)


def test_a_run_resumes_with_its_stored_settings_and_paths(released_run, project):
    command = parse_arguments("train", "--run", released_run)
    stored_config = read_metadata(released_run).config
    assert command.task == "reverie"
    assert command.data_paths.data == project / "data"
    assert command.maps == project / "maps"
    assert command.config.train == stored_config.train
    assert command.config.budget == stored_config.budget
    assert command.explicit_keys == {"run"}


def test_files_and_flags_override_the_stored_settings(released_run):
    config = write_config("[budget]\nsteps = 50\nminutes = 3")
    command = parse_arguments("train", "--run", released_run, config, "--budget.steps=60")
    assert command.config.budget == Budget(steps=60, minutes=3)
    assert command.config.model.width == 32


def test_a_new_run_inherits_only_the_model_of_its_parent(released_run):
    command = parse_arguments("train", "--start-from", released_run, "--preset=small")
    assert command.config.model.width == 32
    assert command.config.train == PRESETS["small"].train


@pytest.mark.parametrize("flag", ["--run", "--start-from"])
def test_a_preset_that_contradicts_a_released_run_is_refused(released_run, flag):
    with pytest.raises(UserError, match="--preset paper contradicts the run"):
        parse_arguments("train", flag, released_run, "--preset=paper")


def test_an_explicit_preset_replaces_the_settings_of_existing_shards(project):
    stored_config = parse_arguments("maps", "--out", project / "maps").config
    config = write_config(f'out = "{project / "maps"}"\nfit.steps = 7')
    assert stored_config != MapConfig()
    assert parse_arguments("maps", config).config == replace(stored_config, fit=replace(stored_config.fit, steps=7))
    assert parse_arguments("maps", "--out", project / "maps", "--preset=default").config == MapConfig()


def test_only_plugins_that_the_user_names_are_trusted(released_run):
    def add_policy(record):
        record["settings"]["model"]["policy"] = "theirs:Policy"
        return record

    update_json(released_run / "run.json", add_policy)
    config = write_config('train.losses = ["mine:Loss"]')
    command = parse_arguments("train", "--run", released_run, config, "--trust", "other:Level")
    assert command.config.model.policy == "theirs:Policy"
    assert set(command.list_trusted_plugins()) == {"mine:Loss", "other:Level"}


@pytest.mark.parametrize(
    "arguments",
    [
        "eval --episodes a.jsonl --split=val_seen",
        "compare a b --json --format=latex",
        "compare a b --json --metrics=sr",
        "compare a --maps-b=m",
        "view m --split=val_seen",
        "report . --split=val_seen",
        "export m --out a --format tokens --viewpoint=v",
        "export m --out a --columns=map",
        "export m --out a --clip=c",
        "maps --no-depth --skip-corrupt-depth",
        "download --parts models --mirror=unused",
        "train --model.options=depth=3",
    ],
)
def test_a_flag_without_effect_is_an_error(arguments):
    ignored_flag = arguments.split()[-1].partition("=")[0]
    with pytest.raises(UserError, match=f"{ignored_flag} has no effect"):
        parse_arguments(*arguments.split()).run()


def test_submit_sends_the_contents_of_config_files():
    first = write_config("model.levels = []\ntrain.seed = 1", "first.toml")
    second = write_config("train.seed = 2\nmaps = 'it\"s'", "second.toml")
    expected = parse_arguments("train", first, second, "--address=auto")
    remote_arguments = parse_arguments("submit", "--", "train", first, second).build_remote_arguments()
    Path("first.toml").unlink()
    Path("second.toml").unlink()
    actual = parse_arguments(*remote_arguments)
    assert actual == expected
    assert actual.explicit_keys == expected.explicit_keys


def test_help_shows_the_defaults_of_the_preset(capsys):
    with pytest.raises(SystemExit):
        parse_arguments("train", "--preset=paper", "--help")
    assert "125000" in capsys.readouterr().out


def test_help_imports_neither_torch_nor_ray():
    script = (
        "import contextlib, sys\nfrom gsvln.jobs.cli import main\n"
        "with contextlib.suppress(SystemExit): main(['train', '--help'])\n"
        "sys.exit(sorted({'torch', 'ray'} & sys.modules.keys()) or 0)"
    )
    process = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stderr


@pytest.mark.parametrize("command_type", ALL_COMMANDS.values())
def test_every_setting_has_help(command_type):
    assert [key for key, setting in get_settings(command_type).items() if not setting.help] == []


def test_the_reference_is_current():
    assert (ROOT / "docs" / "reference.md").read_text("utf-8") == render_reference(), "Run `make docs`."
