"""A run imports only the plugins that the user has named, and only with the source that it was trained with."""

import shutil
import sys

import huggingface_hub.constants  # noqa: F401 - fixes the model cache before a test changes XDG_CACHE_HOME
import pytest

from tests.helpers.fakes import update_json
from tests.helpers.run_commands import evaluate_run, run_failing, run_successfully

MODULE_NAME = "trust_test_policy"
IMPORT_PATH = f"{MODULE_NAME}:CustomPolicy"
SOURCE = "from gsvln.navigator.extend import Policy\n\n\nclass CustomPolicy(Policy):\n    pass\n"


@pytest.fixture
def plugin_run(command, gsvln, tmp_path, monkeypatch):
    """Yield a run of a custom policy, whose module is importable and not imported."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (tmp_path / f"{MODULE_NAME}.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    run_successfully(gsvln, *command(tmp_path / "run", "--model.policy", IMPORT_PATH, "--budget.steps=1"))
    del sys.modules[MODULE_NAME]
    yield tmp_path / "run"
    sys.modules.pop(MODULE_NAME, None)


def test_a_copied_run_imports_nothing_that_the_user_has_not_named(plugin_run, command, gsvln, tmp_path):
    copied_run = shutil.copytree(plugin_run, tmp_path / "copy")
    commands = [
        ["eval", "--run", copied_run],
        ["compare", copied_run],
        ["report", copied_run],
        ["train", "--run", copied_run],
        command(tmp_path / "child", "--start-from", copied_run),
    ]
    for arguments in commands:
        assert f"--trust {IMPORT_PATH}" in run_failing(gsvln, *arguments)
        assert MODULE_NAME not in sys.modules
    assert IMPORT_PATH in evaluate_run(gsvln, copied_run, "--trust", IMPORT_PATH)["plugins"]

    del sys.modules[MODULE_NAME]
    update_json(copied_run / "run.json", lambda content: content | {"plugins": {}})
    assert f"--trust {IMPORT_PATH}" in run_failing(gsvln, "eval", "--run", copied_run)
    assert MODULE_NAME not in sys.modules


def test_the_trained_directory_needs_no_flag_until_the_source_changes(plugin_run, gsvln, tmp_path):
    run_successfully(gsvln, "train", "--run", plugin_run, "--budget.steps=2")
    evaluate_run(gsvln, plugin_run)
    (tmp_path / f"{MODULE_NAME}.py").write_text(SOURCE.replace("pass", "temperature = 2"))
    del sys.modules[MODULE_NAME]
    for name in ("eval", "train"):
        assert f"the source of {IMPORT_PATH} has changed" in run_failing(gsvln, name, "--run", plugin_run)
