"""Reading episodes from annotation files in the formats of R2R, R4R, REVERIE and derived data sets."""

import json
import logging
import math
import re
from array import array
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import Any, Literal

from gsvln.navigator.data.annotation_keys import INSTRUCTION_ID_KEYS, KNOWN_KEYS, METADATA_KEYS, check_keys
from gsvln.navigator.data.episodes import Episode
from gsvln.navigator.data.records import describe_missing_key, read_records
from gsvln.shared.data import DataDirectory
from gsvln.shared.errors import UserError
from gsvln.shared.graphs import Graph

log = logging.getLogger(__name__)

SUFFIXES = (".json", "_enc.json", ".jsonl", "_enc.jsonl", "_instr.json")
FORMAT_HINT = "See docs/data.md for the formats."
REVERIE_INSTRUCTION_ID = re.compile(r"[^_]+_\d+_.+")  # <path>_<object>_<index>

FileRole = Literal["split", "custom", "augmentation"]


def find_split_file(data: DataDirectory, dataset: str, split: str) -> Path | None:
    """Return the annotation file of `dataset`'s `split`, or None if `data` has none."""
    paths = (data.annotations(dataset) / f"{dataset}_{split}{suffix}" for suffix in SUFFIXES)
    return next((path for path in paths if path.is_file()), None)


def read_scan_ids(path: Path) -> set[str]:
    """Return the scan ids that the annotation file at `path` refers to."""
    return {record["scan"] for _, record in _enumerate_records(path)}


def read_episodes(
    path: Path,
    data: DataDirectory,
    has_objects: bool,
    scans: Collection[str] | None = None,
    role: FileRole = "augmentation",
) -> list[Episode]:
    """Read one episode for each instruction of an annotation file. To score them, load them through `tasks`.

    Args:
        path: A .json or .jsonl file.
        data: The data directory with the scans' graphs.
        has_objects: Whether to read REVERIE's target objects.
        scans: The scans to read, or None for all.
        role: What a record may omit. A "split" omits nothing. A "custom" record may omit its id and heading, and
            give a `start` for its path. An "augmentation" record is never scored: it may give only the two ends of
            a shortest path and, for REVERIE, omit its heading.
    """
    episodes: list[Episode] = []
    routes: dict[tuple[str, ...], tuple[int, ...]] = {}  # synthetic files repeat a route many times
    ignored_keys: set[str] = set()
    language_counts: Counter[str] = Counter()
    for record_number, raw_record in _enumerate_records(path):
        if scans is not None and raw_record["scan"] not in scans:
            continue
        try:
            record = _add_target_from_id(raw_record, role) if has_objects else raw_record
            check_keys(record, has_objects)
            if role == "custom":
                ignored_keys |= record.keys() - KNOWN_KEYS - METADATA_KEYS
                record = _add_custom_defaults(record, record_number)
            elif role == "augmentation" and has_objects:
                record = {"heading": 0} | record  # REVERIE's instructions describe the goal, and no turns
            graph = data.graph(record["scan"])
            route_key = (graph.scan, *_get_viewpoints(record))
            if route_key not in routes:
                routes[route_key] = _parse_route(graph, route_key[1:], role)
            heading = _parse_heading(record["heading"])
            target = parse_integer(record["objId"]) if has_objects and record.get("objId") is not None else None
            for episode_id, instruction in _parse_instructions(record):
                episodes.append(Episode(episode_id, graph.scan, instruction, routes[route_key], heading, target))
        except KeyError as error:
            description = describe_missing_key(raw_record, error.args[0])
            raise UserError(f"{path}: record {record_number} {description}. {FORMAT_HINT}") from error
        except (UserError, TypeError, ValueError, OverflowError) as error:
            raise UserError(f"{path}: record {record_number} cannot be used: {error}") from error
        if "language" in record:
            language_counts[str(record["language"])] += 1
    if not episodes and scans is None:
        raise UserError(f"{path} holds no instructions. Get it again.")
    if role == "augmentation" and has_objects and any(episode.target is None for episode in episodes):
        count = sum(episode.target is None for episode in episodes)
        log.warning("%s: %d instruction(s) have no objId, and train only navigation. %s", path, count, FORMAT_HINT)
    if ignored_keys:
        log.warning("%s: these keys are not read: %s. %s", path, ", ".join(sorted(ignored_keys)), FORMAT_HINT)
    for language, count in language_counts.items():
        if not language.lower().startswith("en"):
            log.warning("%s: %d record(s) have language %s. gsvln's text models read English.", path, count, language)
    return episodes


def parse_integer(value: str | float) -> int:
    """Parse an integer that may be stored as a string or a float. Raise ValueError for any other `value`."""
    if isinstance(value, bool) or not float(value).is_integer():
        raise ValueError(f"{value!r} is not a whole number")
    return int(float(value))


def parse_id(value: Any) -> str:
    """Return an episode's or a path's id as a string. Raise ValueError unless `value` is a string or an integer."""
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise ValueError(f"its id must be a string or an integer, got {json.dumps(value)}.")
    return str(parse_integer(value)) if isinstance(value, float) else str(value)  # pandas saves 17 as 17.0


def _enumerate_records(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield each record with its number, from 1."""
    for record_number, record in enumerate(read_records(path), 1):
        if not (isinstance(record, dict) and "scan" in record):
            raise UserError(f"{path}: record {record_number} {describe_missing_key(record, 'scan')}. {FORMAT_HINT}")
        if not isinstance(record["scan"], str):
            raise UserError(
                f"{path}: record {record_number}: 'scan' must be a string, got {json.dumps(record['scan'])}. "
                "Put the scan id in quotes."
            )
        yield record_number, record


def _add_target_from_id(record: dict[str, Any], role: FileRole) -> dict[str, Any]:
    """Set `objId` in DUET's pretraining records, which have it only as the second field of `instr_id`."""
    if record.get("objId") is not None or "instr_id" not in record:
        return record
    instruction_id = parse_id(record["instr_id"])
    # The second field of R2R's <path>_<index> is no object, so the record must be recognizably REVERIE's.
    if not ("pos_vps" in record or (role == "augmentation" and REVERIE_INSTRUCTION_ID.fullmatch(instruction_id))):
        return record
    match = re.match(r"[^_]+_(\d+)(?:_|$)", instruction_id)
    if not match:
        raise ValueError(f"it has no objId, and its instr_id {instruction_id!r} is not <path>_<object>_<index>.")
    return record | {"objId": int(match[1])}


def _add_custom_defaults(record: dict[str, Any], record_number: int) -> dict[str, Any]:
    defaults: dict[str, Any] = {"heading": 0, "path_id": record_number}
    if "instruction" in record:
        defaults["instr_id"] = record.get("id", record.get("instruction_id", record_number))
    if "start" in record:
        defaults["path"] = [record["start"]]
        if "path" in record and _get_viewpoints(record)[0] != record["start"]:
            raise ValueError(f"its start is {record['start']}, but its path begins at {record['path'][0]}. Keep one.")
    return defaults | record


def _get_viewpoints(record: dict[str, Any]) -> list[str]:
    viewpoints = record["path"]
    if not (isinstance(viewpoints, list) and viewpoints):
        raise ValueError(f"its path must be a non-empty list of viewpoint ids, got {json.dumps(viewpoints)}.")
    return viewpoints


def _parse_route(graph: Graph, viewpoints: tuple[str, ...], role: FileRole) -> tuple[int, ...]:
    route = tuple(graph.node(viewpoint) for viewpoint, _ in groupby(viewpoints))
    if len(viewpoints) != 2 or len(route) != 2 or graph.adjacent[route]:
        graph.validate_path(route)
        return route
    if role != "augmentation":
        raise ValueError(
            f"scan {graph.scan} has no edge from {viewpoints[0]} to {viewpoints[1]}. List every viewpoint of the "
            "path: only `gsvln train --augment` completes a path from its two ends."
        )
    if math.isinf(graph.distances_m[route]):
        raise ValueError(f"scan {graph.scan} has no path from {viewpoints[0]} to {viewpoints[1]}. Remove the record.")
    return tuple(graph.find_shortest_path(*route))


def _parse_heading(value: Any) -> float:
    heading = math.nan
    with suppress(TypeError, ValueError):
        heading = float(value)
    if isinstance(value, bool) or not math.isfinite(heading):
        raise ValueError(f"its heading must be a number in radians, got {json.dumps(value, ensure_ascii=False)}.")
    # The sum of two angles in radians may reach 4π, but is no integer.
    if abs(heading) > (math.tau if heading.is_integer() else 2 * math.tau):
        raise ValueError(
            f"its heading must be in radians, from -2π to 2π, got {value}. If the file's headings are in degrees, "
            f"convert them all: {value} degrees is {math.radians(heading):.4f}."
        )
    return heading


def _parse_instructions(record: dict[str, Any]) -> list[tuple[str, "str | array[int]"]]:
    """Return the id and the text, or else the token ids, of each instruction."""
    has_list = "instructions" in record or "instr_encodings" in record
    has_single = "instruction" in record or "instr_encoding" in record or "instruction_id" in record
    if "instr_id" in record or (has_single and not has_list):
        id_key = next((key for key in INSTRUCTION_ID_KEYS if key in record), "instr_id")
        text = record.get("instruction") or record.get("instr_encoding")
        if not text:
            raise ValueError("it has neither an instruction nor an instr_encoding.")
        texts_by_id = {parse_id(record[id_key]): text}
    else:
        texts = record.get("instructions") if "instr_encodings" in record else record["instructions"]
        if not isinstance(texts, list | None):
            raise ValueError("its instructions are not a list. Put them in square brackets.")
        prefix = parse_id(record["id"] if "id" in record else record["path_id"])
        texts = texts or record.get("instr_encodings", [])
        texts_by_id = {f"{prefix}_{index}": text for index, text in enumerate(texts)}
    if not texts_by_id:
        raise ValueError("it has no instructions.")
    return [(episode_id, _parse_instruction(text, episode_id)) for episode_id, text in texts_by_id.items()]


def _parse_instruction(value: Any, episode_id: str) -> "str | array[int]":
    if not (value.strip() if isinstance(value, str) else value):
        raise ValueError(f"instruction {episode_id} is empty.")
    if isinstance(value, str):
        return value
    try:
        return array("H", value)
    except (TypeError, OverflowError) as error:
        raise ValueError(
            f"instruction {episode_id} must be a string or a list of BERT token ids, got {json.dumps(value)[:60]}."
        ) from error
