"""The built wheel."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

from gsvln.shared.version import PACKAGES, ROOT


def test_the_wheel_contains_every_source_file_under_gsvln_and_runs(tmp_path):
    source_directory = tmp_path / "source"
    site_directory = tmp_path / "site"
    for name in ("gsvln", *PACKAGES):
        ignore = shutil.ignore_patterns("__pycache__")
        shutil.copytree(ROOT / name, source_directory / name, symlinks=True, ignore=ignore)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copyfile(ROOT / name, source_directory / name)
    source_paths = [path for name in PACKAGES for path in (source_directory / name).rglob("*") if path.is_file()]
    build_script = f"from setuptools.build_meta import build_wheel; build_wheel({str(tmp_path)!r})"
    subprocess.run([sys.executable, "-c", build_script], cwd=source_directory, capture_output=True, check=True)

    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site_directory)
        member_names = {name for name in wheel.namelist() if ".dist-info/" not in name}
    expected_names = {"gsvln/__init__.py", "gsvln/__main__.py", "gsvln/py.typed"}
    expected_names |= {f"gsvln/{path.relative_to(source_directory)}" for path in source_paths}
    assert member_names == expected_names

    help_script = "import gsvln.jobs.cli as cli; print(cli.__file__); cli.main(['maps', '--help'])"
    output = subprocess.check_output([sys.executable, "-c", help_script], cwd=site_directory, text=True)
    assert Path(output.splitlines()[0]).is_relative_to(site_directory)
    assert "--fit.steps" in output
