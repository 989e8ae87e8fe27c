"""JSON records of annotation and prediction files: reading them, and detecting misspelled keys."""

import difflib
import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from gsvln.shared.errors import UserError
from gsvln.shared.files import read_json

MIN_KEY_SIMILARITY = 0.75  # the ratio of a four-letter key with two letters transposed


def read_records(path: Path) -> Iterator[Any]:
    """Yield each line of a .jsonl file, each element of a JSON list, or a JSON file's only record."""
    if path.suffix.lower() != ".jsonl":
        content = read_json(path)
        yield from content if isinstance(content, list) else [content]
        return
    with path.open("rb") as lines:
        for line_number, line in enumerate(lines, 1):
            try:
                if line.strip():
                    yield json.loads(line)
            except ValueError as error:
                raise UserError(f"{path}: line {line_number} is not valid UTF-8 JSON ({error}). Repair it.") from error


def normalize_key(key: str) -> str:
    """Return `key` in lower case, without separators or whitespace."""
    return re.sub(r"[\W_]", "", key.casefold())


def find_similar_key(key: str, expected_keys: Collection[str]) -> str | None:
    """Return the element of `expected_keys` that `key` is a probable misspelling of, if any."""
    keys_by_normal_form = {normalize_key(expected_key): expected_key for expected_key in expected_keys}
    matches = difflib.get_close_matches(normalize_key(key), keys_by_normal_form, 1, MIN_KEY_SIMILARITY)
    return keys_by_normal_form[matches[0]] if matches else None


def describe_missing_key(record: Any, key: str) -> str:
    """Return the predicate of an error message about a `record` that lacks `key`, with the keys that it has."""
    if not isinstance(record, dict):
        return f"has no {key!r}: expected a JSON object, got {json.dumps(record)[:40]}"
    if similar_key := find_similar_key(key, record):
        return f"has no {key!r} (the most similar key is {similar_key!r})"
    return f"has no {key!r} (its keys are {list(record)[:10]})"
