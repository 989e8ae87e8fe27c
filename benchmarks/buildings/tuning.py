"""A data directory for hyperparameter tuning, in which eight held-out training scans replace val_unseen."""

from pathlib import Path

from gsvln.shared.data import DataDirectory
from gsvln.shared.files import read_json, write_json

# Every fourth, in id order, of the training scans that have at least 90 R2R paths.
HELD_OUT_SCANS = (
    "1pXnuDYAj8r",
    "7y3sRwLe3Va",
    "E9uDoFAP3SH",
    "S9hNv5qa7GM",
    "V2XKFyX4ASd",
    "VzqfbhrpDEA",
    "b8cTxDM8gDG",
    "r47D5H71a5s",
)


def write_tuning_data(data: DataDirectory, output_directory: Path) -> DataDirectory:
    """Split the R2R and REVERIE training sets of `data` into `output_directory`, and return that data directory."""
    for dataset in ("R2R", "REVERIE"):
        records = read_json(data.annotations(dataset) / f"{dataset}_train.json")
        splits = {
            "train": [record for record in records if record["scan"] not in HELD_OUT_SCANS],
            "val_unseen": [record for record in records if record["scan"] in HELD_OUT_SCANS],
        }
        for split, split_records in splits.items():
            write_json(output_directory / "annotations" / f"{dataset}_{split}.json", split_records, indent=None)
    link_targets = {"connectivity": data.connectivity, "annotations/BBox": data.annotations("REVERIE") / "BBox"}
    for name, target in link_targets.items():
        (output_directory / name).unlink(missing_ok=True)
        (output_directory / name).symlink_to(target.absolute())
    return DataDirectory(output_directory)
