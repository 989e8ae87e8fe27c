"""Label sets for zero-shot classification: the default indoor labels, or a user's file."""

from functools import cache
from pathlib import Path

from gsvln.shared.errors import UserError

MAX_LABEL_COUNT = 20_000


@cache
def load_default_labels() -> tuple[str, ...]:
    """Return the labels of common indoor objects and surfaces in `labels.txt`."""
    return tuple(read_labels(Path(__file__).with_name("labels.txt")))


def read_labels(path: Path) -> list[str]:
    """Read the UTF-8 file at `path`, which has a label per line. Blank and duplicate lines are skipped."""
    try:
        lines = path.read_text("utf-8-sig").splitlines()
    except UnicodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8, with one label per line.") from error
    labels = list(dict.fromkeys(line.strip() for line in lines if line.strip()))
    if not 1 <= len(labels) <= MAX_LABEL_COUNT:
        raise UserError(f"{path} has {len(labels):,} labels, expected 1 to {MAX_LABEL_COUNT:,}, one per line.")
    return labels
