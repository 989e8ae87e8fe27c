"""Loading episodes, generating R4R, and sampling batches."""

import json

import pytest

from gsvln.navigator.data.annotations import read_episodes
from gsvln.navigator.data.r4r import join_paths
from gsvln.navigator.data.sampler import BATCHES_PER_POOL, EpisodeSampler
from gsvln.navigator.environment.tasks import TASKS, list_split_scans, load_split
from gsvln.shared.data import DataDirectory
from gsvln.shared.errors import UserError
from gsvln.shared.files import read_json
from tests.helpers.fakes import update_json

R2R = TASKS["r2r"]


@pytest.fixture
def records(houses):
    return read_json(houses.data / "annotations" / "R2R_val_seen.json")


def flatten_records(records):
    """Return one record for every instruction."""
    return [
        {key: record[key] for key in ("scan", "path", "heading")}
        | {"instr_id": f"{record['path_id']}_{index}", "instruction": instruction}
        for record in records
        for index, instruction in enumerate(record["instructions"])
    ]


def encode_json(records):
    return json.dumps(list(records)).encode()


def encode_for_windows(text):
    return text.replace("\n", "\r\n").encode("utf-8-sig")


ENCODERS = {
    "windows.json": lambda records: encode_for_windows(json.dumps(records, indent=1)),
    "enc.json": lambda records: encode_json(record | {"instr_encodings": [[101, 102]] * 3} for record in records),
    "pandas.json": lambda records: encode_json(record | {"path_id": float(record["path_id"])} for record in records),
    "flat.json": lambda records: encode_json(flatten_records(records)),
    "lines.jsonl": lambda records: encode_for_windows("\n".join(map(json.dumps, flatten_records(records))) + "\n\n"),
}


@pytest.mark.parametrize("file_name", ENCODERS)
def test_all_annotation_formats_give_the_same_episodes(houses, records, tmp_path, file_name):
    (tmp_path / file_name).write_bytes(ENCODERS[file_name](records))
    assert read_episodes(tmp_path / file_name, houses, False) == load_split(houses, R2R, "val_seen")


def test_an_instruction_may_have_only_token_ids(houses, records, tmp_path):
    record = flatten_records(records)[0] | {"instruction": None, "instr_encoding": [101, 3328, 102]}
    (tmp_path / "ids.jsonl").write_text(json.dumps(record))
    assert read_episodes(tmp_path / "ids.jsonl", houses, False)[0].instruction.tolist() == [101, 3328, 102]


@pytest.mark.parametrize(
    ("make_fields", "message"),
    [
        (lambda record: {"scan": "house9"}, "no scan house9"),
        (lambda record: {"path": ["nowhere"]}, "no viewpoint nowhere"),
        (lambda record: {"path": record["path"][::2]}, "no edge"),
        (lambda record: {"instructions": "Go."}, "not a list"),
        (lambda record: {"instructions": ["Go.", " "]}, "is empty"),
        (lambda record: {"path_id": None}, "null"),
    ],
)
def test_an_invalid_record_is_rejected_with_its_number(houses, records, tmp_path, make_fields, message):
    (tmp_path / "bad.json").write_text(json.dumps([records[0], records[1] | make_fields(records[1])]))
    with pytest.raises(UserError, match=f"bad.json: record 2 .*{message}"):
        read_episodes(tmp_path / "bad.json", houses, False)


@pytest.mark.parametrize(
    ("task", "make_record", "message"),
    [
        ("r2r", lambda first, second: second | {"path_id": first["path_id"]}, "appears twice"),
        ("r2r", lambda first, second: second | {"path": second["path"][:1]}, "has only its start"),
        ("r2r", lambda first, second: None, "record 2 has no 'scan'"),
        ("reverie", lambda first, second: second | {"objId": None}, "has no objId"),
        ("reverie", lambda first, second: second | {"objId": 2.5}, "not a whole number"),
    ],
)
def test_a_split_that_would_get_wrong_metrics_is_rejected(data, task, make_record, message):
    path = data / "annotations" / f"{TASKS[task].dataset}_val_seen.json"
    update_json(path, lambda records: [records[0], make_record(*records[:2])])
    with pytest.raises(UserError, match=f"{path.name}: .*{message}"):
        list_split_scans(DataDirectory(data), "val_seen")
        load_split(DataDirectory(data), TASKS[task], "val_seen")


def test_r4r_joins_paths_that_share_an_endpoint(houses):
    r2r_episodes = load_split(houses, R2R, "val_unseen")
    first = r2r_episodes[0]
    second = next(episode for episode in r2r_episodes if episode.path[0] == first.path[-1])
    joined = load_split(houses, TASKS["r4r"], "val_unseen")[0]
    assert joined.path == first.path + second.path[1:]
    assert joined.heading == first.heading
    assert joined.instruction == first.instruction + second.instruction


def normalize_episodes(episodes):
    """Return `episodes` without their ids, order and whitespace."""
    return sorted(
        (episode.scan, episode.path, episode.heading, episode.instruction.replace(" ", "")) for episode in episodes
    )


def test_generated_r4r_has_the_published_path_counts_and_matches_the_real_file(samples):
    data = DataDirectory(samples / "vln")
    splits = {split: join_paths(load_split(data, R2R, split), data) for split in ("train", "val_seen", "val_unseen")}
    path_counts = [sum(episode.id.endswith("_0") for episode in episodes) for episodes in splits.values()]
    assert path_counts == [25_921, 115, 5_026]
    assert normalize_episodes(splits["val_seen"]) == normalize_episodes(load_split(data, TASKS["r4r"], "val_seen"))


def test_an_epoch_samples_every_episode_once(houses):
    episodes = load_split(houses, R2R, "train")[: 8 * BATCHES_PER_POOL]
    batches = [EpisodeSampler(episodes, 3).sample_batch(index, 4) for index in range(2 * BATCHES_PER_POOL)]
    assert sorted(episode.id for batch in batches for episode in batch) == sorted(episode.id for episode in episodes)
