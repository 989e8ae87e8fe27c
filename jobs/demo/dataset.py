"""Generates a complete synthetic data directory. R4R is derived from its R2R annotations, as for real data."""

from collections import defaultdict
from pathlib import Path

import numpy as np
from tqdm import tqdm

from gsvln.jobs.demo.house import build_house
from gsvln.jobs.demo.instructions import generate_paths, make_r2r_annotation, make_reverie_annotation
from gsvln.jobs.demo.scans import write_house
from gsvln.shared.data import DataDirectory
from gsvln.shared.files import write_json

VAL_SEEN_INTERVAL = 10  # One in this many paths of a training house goes to val_seen.


def generate_dataset(data_directory: Path, house_count: int) -> None:
    """Write scans, graphs, and R2R and REVERIE annotations. The output is deterministic.

    Args:
        data_directory: The output directory.
        house_count: The number of houses. The last is val_unseen, and the rest are train and val_seen.
    """
    annotations_by_file = defaultdict(list)
    for house_index in tqdm(range(house_count), "houses", unit="house"):
        rng = np.random.default_rng(house_index)
        house = build_house(f"house{house_index}", rng)
        write_house(house, data_directory, rng)
        graph = DataDirectory(data_directory).graph(house.scan)
        is_unseen = house_index == house_count - 1
        path_annotations = generate_paths(house, graph, repeat_count=1 if is_unseen else 2, rng=rng)
        for path_index, annotation in enumerate(path_annotations):
            split = _select_split(is_unseen, path_index)
            annotations_by_file[f"R2R_{split}.json"].append(make_r2r_annotation(annotation, house, rng))
            annotations_by_file[f"REVERIE_{split}.json"].append(make_reverie_annotation(annotation, house, rng))
    for file_name, annotations in annotations_by_file.items():
        write_json(data_directory / "annotations" / file_name, annotations)


def _select_split(is_unseen: bool, path_index: int) -> str:
    if is_unseen:
        return "val_unseen"
    return "val_seen" if path_index % VAL_SEEN_INTERVAL == 0 else "train"
