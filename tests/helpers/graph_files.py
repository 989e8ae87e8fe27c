"""Reorders connectivity files without changing their graphs."""

import numpy as np

from gsvln.shared.files import read_json, write_json


def permute_entries(entries, order):
    """Return the entries in `order`, with their `unobstructed` columns in the same order."""
    return [
        entries[row] | {"unobstructed": [entries[row]["unobstructed"][column] for column in order]} for row in order
    ]


def shuffle_graphs(data_directory):
    """Shuffle the entries of every connectivity file in `data_directory`, in place."""
    rng = np.random.default_rng(0)
    for path in sorted(data_directory.glob("connectivity/*_connectivity.json")):
        entries = read_json(path)
        write_json(path, permute_entries(entries, rng.permutation(len(entries))))
