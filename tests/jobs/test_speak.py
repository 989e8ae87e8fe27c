"""Tests of `gsvln speak`, and of the word vectors with which training calibrates word-to-object matching."""

from itertools import islice

import pytest

from gsvln.navigator.data.annotations import read_episodes
from gsvln.navigator.data.feature_store import load_feature_store
from gsvln.navigator.environment.graph import BatchedNavGraph
from gsvln.navigator.environment.tasks import TASKS, load_split
from gsvln.navigator.model.levels import list_required_records
from gsvln.navigator.runs.checkpoints import read_checkpoint
from gsvln.navigator.runs.directory import RunDirectory
from gsvln.navigator.speaker.paths import sample_episodes
from gsvln.shared.boxes import BoxAnnotations
from gsvln.shared.devices import CPU
from gsvln.shared.files import read_json
from tests.helpers.fakes import TINY_TRAIN_FLAGS, update_json, write_random_shards

TINY_SPEAK_FLAGS = ["--steps=2", "--batch=4", "--count=20"]


@pytest.mark.parametrize("task", ["r2r", "reverie"])
def test_synthetic_episodes_are_reproducible_and_can_be_trained_on(houses, house_maps, gsvln, tmp_path, task):
    inputs = ["--data", houses.data, "--maps", house_maps, "--task", task]
    first_path = tmp_path / "first.jsonl"
    second_path = tmp_path / "second.jsonl"
    for path in (first_path, second_path):
        assert gsvln("speak", *inputs, "--out", path, *TINY_SPEAK_FLAGS)[0] == 0
    assert first_path.read_text() == second_path.read_text()

    episodes = read_episodes(first_path, houses, TASKS[task].has_objects)
    assert len(episodes) == 20
    assert {episode.scan for episode in episodes} == {"house0"}
    train_flags = [*TINY_TRAIN_FLAGS, "--budget.steps=2", "--augment", first_path]
    assert gsvln("train", *inputs, "--run", tmp_path / "run", *train_flags)[0] == 0


def test_sampled_episodes_exclude_validation_paths_and_targets(houses, noise_maps):
    task = TASKS["reverie"]
    graph = houses.graph("house0")
    train_episodes = load_split(houses, task, "train")
    store = load_feature_store(noise_maps, [graph], list_required_records([], task), CPU)
    batched_graph = BatchedNavGraph([graph], CPU)

    episodes = list(islice(sample_episodes(train_episodes, [], batched_graph, store, 0), 500))
    for episode in episodes:
        boxes = BoxAnnotations(houses).read_boxes("house0", graph.viewpoints[episode.path[-1]])
        assert episode.target in {box.object_id for box in boxes}

    excluded_episodes = episodes[:2]
    remaining_episodes = list(islice(sample_episodes(train_episodes, excluded_episodes, batched_graph, store, 0), 500))
    for episode in excluded_episodes:
        assert episode.path not in {remaining.path for remaining in remaining_episodes}
        assert episode.target not in {remaining.target for remaining in remaining_episodes}


@pytest.mark.parametrize(("name", "message"), [("a.jsonl", "must name a new file"), ("a.txt", "must end in .jsonl")])
def test_speak_does_not_overwrite_a_file(houses, noise_maps, gsvln, tmp_path, name, message):
    path = tmp_path / name
    path.write_text("existing content")
    assert message in gsvln("speak", "--data", houses.data, "--maps", noise_maps, *TINY_SPEAK_FLAGS, "--out", path)[2]
    assert path.read_text() == "existing content"


def test_speak_rejects_an_unseen_scan_in_the_train_split(data, noise_maps, gsvln, tmp_path):
    path = tmp_path / "synthetic.jsonl"
    unseen_record = read_json(data / "annotations/R2R_val_unseen.json")[0] | {"path_id": 10**6}
    update_json(data / "annotations/R2R_train.json", lambda records: [*records, unseen_record])
    messages = gsvln("speak", "--data", data, "--maps", noise_maps, *TINY_SPEAK_FLAGS, "--out", path)[2]
    assert "pre-exploration" in messages
    assert not path.exists()


def test_training_embeds_words_with_the_encoder_of_the_maps(mapped_run):
    word_vectors = read_checkpoint(RunDirectory(mapped_run).find_checkpoint("best"), "policy.sightings.")
    assert sorted(word_vectors) == ["instances.vectors", "views.vectors"]
    for vectors in word_vectors.values():
        assert 20 < vectors.any(1).sum() < 200


def test_training_rejects_maps_whose_encoder_is_missing(houses, command, gsvln, tmp_path):
    maps = write_random_shards(houses, tmp_path / "maps", settings={"clip": {"model": "0" * 64}})
    status, _, messages = gsvln(*command(tmp_path / "run", "--budget.steps=1", "--maps", maps))
    assert status == 1
    assert "--clip" in messages


def test_training_disables_word_matching_on_maps_without_an_encoder(command, gsvln, tmp_path):
    status, _, messages = gsvln(*command(tmp_path / "run", "--budget.steps=1"))
    assert status == 0
    assert "name no text encoder" in messages
    assert not RunDirectory(tmp_path / "run").read_metadata().config.model.match_words
