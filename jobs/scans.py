"""Resolves the value of `--scans` to scan ids."""

import re

from gsvln.navigator.environment.tasks import list_split_scans
from gsvln.shared.data import DataDirectory, validate_known_id
from gsvln.shared.errors import UserError


def select_scans(data: DataDirectory, selection: str) -> list[str]:
    """Return the distinct scans of `data` that `selection` names: `all`, or comma-separated scan ids and splits."""
    known_scans = data.scan_ids
    names = re.findall(r"[^,\s]+", selection)
    if names == ["all"]:
        return known_scans
    if not names:
        raise UserError("--scans is empty. Give all, a split, or comma-separated scan ids.")
    scans = [scan for name in names for scan in list_split_scans(data, name) or [name]]
    for scan in scans:
        validate_known_id("scan", scan, known_scans, data.connectivity)
    return list(dict.fromkeys(scans))
