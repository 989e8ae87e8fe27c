"""Checks that training never visits a scan of an unseen split."""

from collections.abc import Collection, Iterable, Mapping

from gsvln.navigator.data.episodes import Episode
from gsvln.navigator.environment.tasks import list_split_scans
from gsvln.shared.data import DataDirectory
from gsvln.shared.errors import UserError

UNSEEN_SPLITS = ("val_unseen", "test")


def list_unseen_scans(data: DataDirectory, validation_episodes: Iterable[Episode]) -> dict[str, set[str]]:
    """Return the held-out scans by split.

    Args:
        data: The data directory. The files of every task count, because the tasks share scans.
        validation_episodes: The run's val_unseen, which a custom task may read from elsewhere.
    """
    unseen_scans = {split: set(list_split_scans(data, split)) for split in UNSEEN_SPLITS}
    unseen_scans["val_unseen"] |= {episode.scan for episode in validation_episodes}
    return unseen_scans


def validate_no_unseen_scans(
    scans: Collection[str], source: str, unseen_scans: Mapping[str, set[str]], hint: str
) -> None:
    """Raise UserError with `hint` if the training `scans` of `source` include any of `unseen_scans`."""
    for split, split_scans in unseen_scans.items():
        if leaked_scans := sorted(split_scans.intersection(scans)):
            raise UserError(
                f"{source} visits {leaked_scans[0]}, an unseen scan of {split}. Training there is pre-exploration, "
                f"and the scores would not count. {hint}"
            )
