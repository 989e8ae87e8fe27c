"""Reads NavGPT's viewpoint descriptions: three captions and the nearby objects for every one of eight sectors."""

import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from gsvln.shared.files import read_json

SECTOR_COUNT = 8
SECTOR_ANGLE = 2 * np.pi / SECTOR_COUNT


@dataclass(frozen=True)
class NearbyObject:
    """An object that NavGPT lists at a viewpoint."""

    label: str
    heading: float
    distance_m: float
    sector_count: int  # the number of sectors that list it


@dataclass(frozen=True)
class ViewpointDescription:
    """The captions and objects of one viewpoint."""

    captions: list[list[str]]  # by sector, then by elevation: down, middle, top
    objects: list[NearbyObject]


def read_descriptions(data_directory: Path, scan: str) -> dict[str, ViewpointDescription]:
    """Read the descriptions of `scan` from captions/ and objects/ in `data_directory`, by viewpoint."""
    captions = read_json(data_directory / "captions" / f"{scan}.json")
    objects = read_json(data_directory / "objects" / f"{scan}.json")
    return {
        viewpoint: ViewpointDescription(list(map(_parse_captions, sectors)), _merge_objects(objects[viewpoint]))
        for viewpoint, sectors in captions.items()
    }


def normalize_label(label: str) -> str:
    """Convert an annotation's `label` to plain words: `chair_2` to "chair", and `sofa#chair` to "sofa chair"."""
    return " ".join(re.sub(r"_\d+$|[#/]", " ", label).split())


def _parse_captions(sector_text: str) -> list[str]:
    """Extract the captions from lines of the form "elevation: caption"."""
    return [line.partition(": ")[2] for line in sector_text.split("\n")]


def _merge_objects(sectors: list[dict[str, dict[str, float]]]) -> list[NearbyObject]:
    """Merge the entries with equal label and distance, which are one wide object listed in several sectors."""
    object_headings = defaultdict(list)
    for sector in sectors:
        for label, position in sector.items():
            object_headings[normalize_label(label), position["distance"]].append(np.radians(position["heading"]))
    objects = []
    for (label, distance_m), headings in object_headings.items():
        circular_mean = float(np.angle(np.exp(1j * np.array(headings)).sum()))
        objects.append(NearbyObject(label, circular_mean, distance_m, len(headings)))
    return objects
