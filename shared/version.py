"""Identifies the running gsvln code, so that results can record it."""

import functools
import json
import os
import subprocess
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from gsvln.shared.files import compute_fingerprint, hash_file

ROOT = Path(__file__).resolve().parents[1]  # a checkout, or the installed package
PACKAGES = ("shared", "preprocess", "navigator", "jobs")
CODE_VERSION_ENV_VAR = "GSVLN_CODE"
"""Passes the submitter's code version, as JSON, to a cluster job, which has the source but no Git checkout."""


@functools.cache
def get_code_version() -> dict[str, Any]:
    """Return the package `version`, the Git `commit` if known, and a `source` hash that covers uncommitted edits."""
    if CODE_VERSION_ENV_VAR in os.environ:
        return json.loads(os.environ[CODE_VERSION_ENV_VAR])
    paths = [path for package in PACKAGES for path in (ROOT / package).rglob("[!.]*.py")]
    source_hash = compute_fingerprint({path.relative_to(ROOT).as_posix(): hash_file(path) for path in paths})
    version = None
    commit = None
    with suppress(metadata.PackageNotFoundError):
        distribution = metadata.distribution("gsvln")
        version = distribution.version
        direct_url = json.loads(distribution.read_text("direct_url.json") or "{}")
        commit = direct_url.get("vcs_info", {}).get("commit_id")
    if (ROOT / ".git").exists():
        with suppress(OSError, subprocess.CalledProcessError):
            command = ["git", "-C", str(ROOT), "rev-parse", "HEAD"]
            commit = subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    return {"version": version, "commit": commit, "source": source_hash}


def format_version(code_version: dict[str, Any] | None) -> str:
    """Format `code_version`, a result of `get_code_version`, or None if no version was recorded."""
    if not code_version:
        return "a gsvln that did not record its version"
    short_commit = (code_version["commit"] or "unknown")[:7]
    return f"gsvln {code_version['version']} (commit {short_commit}, source {code_version['source']})"
