"""The keys of an annotation record. Data sets add their own, so only an unknown key that hides a value is an error."""

import functools
import re
from collections.abc import Mapping
from typing import Any

from gsvln.navigator.data.records import find_similar_key, normalize_key

TEXT_KEYS = ("instruction", "instructions", "instr_encoding", "instr_encodings")
INSTRUCTION_ID_KEYS = ("instr_id", "instruction_id", "id")
PATH_ID_KEYS = ("id", "path_id")
KNOWN_KEYS = frozenset({"scan", "path", "start", "heading", "objId", *TEXT_KEYS, *INSTRUCTION_ID_KEYS, *PATH_ID_KEYS})
METADATA_KEYS = frozenset({"distance", "language"})  # R2R's and RxR's; they determine no episode
HEADING_SYNONYM = re.compile(r"heading|yaw|azimuth|bearing|facing|orientation|rotation|^(?:angle|direction|theta)$")


def check_keys(record: Mapping[str, Any], has_objects: bool) -> None:
    """Raise ValueError if `record` belongs to R2R-Back, or has a misspelled key whose value would be ignored.

    Args:
        record: One annotation record, before defaults are applied.
        has_objects: Whether the task reads `objId`.
    """
    for key, expected_key in _find_misspelled_keys(tuple(record), has_objects):
        if expected_key not in record or str(record[expected_key]) != str(record[key]):
            raise ValueError(f"its key {key!r} is not read: expected {expected_key!r}. Rename or remove that key.")


def check_not_r2r_back(keys: tuple[str, ...]) -> None:
    """Raise ValueError if `keys` are those of an annotation or a prediction of HAMT's R2R-Back."""
    if "midstop" in map(normalize_key, keys):
        raise ValueError(
            "it has a 'midstop', so it belongs to R2R-Back, which gsvln does not support. Its paths end at their "
            "start, so R2R's metrics would count standing still as a success. Use R2R's files, or HAMT's scorer."
        )


@functools.lru_cache  # the records of a file share a few sets of keys
def _find_misspelled_keys(keys: tuple[str, ...], has_objects: bool) -> list[tuple[str, str]]:
    """Return (actual, expected) pairs: variants in case or separators, and near matches of a missing key."""
    check_not_r2r_back(keys)
    read_keys = KNOWN_KEYS if has_objects else KNOWN_KEYS - {"objId"}
    keys_by_normal_form = {normalize_key(key): key for key in read_keys}
    id_keys = PATH_ID_KEYS if "instructions" in keys or "instr_encodings" in keys else INSTRUCTION_ID_KEYS
    alternatives = [("path",), ("path", "start"), ("heading",), ("objId",), TEXT_KEYS, id_keys]
    missing_keys = [key for group in alternatives if set(group).isdisjoint(keys) for key in group if key in read_keys]
    pairs = []
    for key in keys:
        if key in KNOWN_KEYS:
            continue
        expected_key = keys_by_normal_form.get(normalize_key(key)) or find_similar_key(key, missing_keys)
        if "heading" in missing_keys and HEADING_SYNONYM.search(normalize_key(key)):
            expected_key = "heading"
        if expected_key:
            pairs.append((key, expected_key))
    return pairs
