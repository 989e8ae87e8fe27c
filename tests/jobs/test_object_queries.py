"""Merging, labelling and searching objects, in shards whose instance features are their labels' text embeddings."""

import json
import os
import shutil

import h5py
import numpy as np
import pytest
from plyfile import PlyData

from gsvln import Maps, UserError
from gsvln.preprocess.config import ClipConfig
from gsvln.preprocess.models import PretrainedModel
from gsvln.preprocess.query.text_scorer import TextScorer
from gsvln.shared import weights
from gsvln.shared.records import Gaussians, Tokens
from gsvln.shared.store import IMPORTED, TierData, write_shard
from tests.helpers.fakes import update_json, write_tiny_clip
from tests.helpers.ray_cast_shards import SETTINGS, build_tokens, embed_labels, write_room_shard

POSITIONS_M = np.array([[0.0, 0, 1.5], [1, 0, 1.5], [2, 0, 1.5], [3, 0, 1.5]])
# The label and the box corners of every part. The mirror has no depth.
PARTS = {
    "left": ("chair", (0, 2, 0), (0.5, 2.5, 1)),
    "right": ("chair", (0.6, 2, 0), (1.1, 2.5, 1)),
    "arm": ("chair", (0.1, 2.1, 1), (0.4, 2.4, 1.05)),
    "piano": ("piano", (2, -3, 0), (3.5, -2.4, 0.7)),
    "vase": ("vase", (2.4, -2.8, 0.7), (2.6, -2.6, 1)),
    "mirror": ("mirror", None, None),
}
# For every viewpoint, the parts of every instance.
SEGMENTATIONS = [
    [["left"], ["right"], ["arm"], ["mirror"]],
    [["left", "arm"], ["right"], ["piano"], ["vase"]],
    [["left", "arm", "right"], ["piano"], ["vase"]],  # Two chairs are segmented as one.
    [["left", "arm"], ["right"], ["piano"]],
]
NO_GAUSSIANS = Gaussians(*(np.zeros((0, *shape)) for shape in ([3], [3], [4], [], [3])), np.zeros(0, int))
TEXT_CALLS = {
    "query": lambda maps: maps.query("a piano"),
    "scores": lambda maps: maps.scores("a piano", "flat"),
    "confidences": lambda maps: maps.confidences("a piano", "flat"),
    "objects": lambda maps: maps.objects("flat"),
}
GAUSSIAN_CALLS = {
    "gaussians": lambda maps: maps.gaussians("flat", "a"),
    "render": lambda maps: maps.render("flat", "a"),
    "objects": lambda maps: maps.objects("flat"),
}


def write_single_viewpoint(directory, settings, *records):
    tiers = [TierData(settings, [record]) for record in records]
    write_shard(directory / "flat.h5", "flat", ["a"], POSITIONS_M[:1], *tiers)
    return Maps(directory)


@pytest.fixture(scope="module")
def maps_directory(clip, tmp_path_factory):
    return write_room_shard(clip, tmp_path_factory.mktemp("maps"), PARTS, SEGMENTATIONS, POSITIONS_M)


def test_an_object_is_listed_once_with_its_label_box_and_viewpoints(maps_directory, gsvln):
    objects = json.loads(gsvln("objects", maps_directory, "--json")[1])
    assert sorted(item["name"] for item in objects) == ["chair", "chair", "piano", "vase"]
    objects_by_label = {item["name"]: item for item in objects}
    piano = objects_by_label["piano"]
    assert piano["viewpoints"] == list("bcd")
    # The far edge of its top is seen at a grazing angle, where adjacent rays are 20 cm apart.
    assert np.array([piano["low_m"], piano["high_m"]]) == pytest.approx(np.array(PARTS["piano"][1:]), abs=0.1)


def test_an_instance_without_depth_is_unconfirmed_and_has_no_box(maps_directory, gsvln):
    [mirror] = [item for item in Maps(maps_directory).objects("flat", include_all=True) if item.name == "mirror"]
    assert mirror.status == "unconfirmed"
    assert mirror.low_m is None
    assert "not measured" in gsvln("objects", maps_directory, "--scan=flat", "--include-all")[1]


def test_a_query_returns_distinct_objects_and_reports_when_none_matches(maps_directory, gsvln):
    matches = Maps(maps_directory).query("a chair")
    assert [match.good for match in matches] == [True, True, False, False, False]
    assert len({match.object for match in matches}) == 5
    assert matches[0].name == "chair"
    assert Maps(maps_directory).query("chair") == matches
    assert gsvln("query", maps_directory, "a toilet")[1].startswith("No good match")
    assert "No good match" not in gsvln("query", maps_directory, "a piano")[1]


def test_queries_scores_confidences_and_objects_agree(maps_directory):
    maps = Maps(maps_directory)
    [match] = maps.query("a piano", top=1)
    assert match.score == maps.scores("a piano", "flat").max()
    confidences = maps.confidences("a piano", "flat")
    assert match.confidence == confidences.max()
    piano = maps.objects("flat")[match.object]
    assert piano.instances == np.flatnonzero(confidences >= 0.5).tolist()
    assert piano.confidence == pytest.approx(match.confidence, abs=1e-4)


def test_maps_without_depth_match_texts_and_refuse_to_render(clip, tmp_path):
    tokens = build_tokens(NO_GAUSSIANS, embed_labels(clip, ["piano", "vase"]))
    maps = write_single_viewpoint(tmp_path, SETTINGS | {"no_depth": True}, NO_GAUSSIANS, tokens)
    assert [(item.name, item.low_m) for item in maps.objects("flat")] == [("piano", None), ("vase", None)]
    assert [(match.name, match.range_m) for match in maps.query("a vase")] == [("vase", None), ("piano", None)]
    assert maps.scores("a vase", "flat").argmax() == 1
    assert (maps.confidences("a vase", "flat") >= 0.5).tolist() == [False, True]
    assert len(maps.gaussians("flat", "a").means_m) == 0
    with pytest.raises(UserError, match="--no-depth"):
        maps.render("flat", "a")


def test_a_viewpoint_whose_depth_is_invalid_renders_as_unmapped(clip, tmp_path):
    tokens = build_tokens(NO_GAUSSIANS, embed_labels(clip, ["piano"]))
    maps = write_single_viewpoint(tmp_path, SETTINGS, NO_GAUSSIANS, tokens)
    assert np.isnan(maps.render("flat", "a", width=8, height=6).depth_m).all()


@pytest.mark.parametrize("call", TEXT_CALLS)
def test_a_map_without_instances_gives_empty_results(call, tmp_path):
    maps = write_single_viewpoint(tmp_path, SETTINGS, NO_GAUSSIANS, build_tokens(NO_GAUSSIANS, np.zeros((0, 512))))
    assert len(TEXT_CALLS[call](maps)) == 0


@pytest.mark.parametrize("encoder_settings", [SETTINGS, {}])
@pytest.mark.parametrize("call", TEXT_CALLS | GAUSSIAN_CALLS)
def test_imported_shards_refuse_calls_that_need_a_map(call, encoder_settings, tmp_path):
    tokens = Tokens.from_view_features(np.ones((36, 512)))
    maps = write_single_viewpoint(tmp_path, encoder_settings | {IMPORTED: {"width": 512}}, tokens)
    assert maps.tokens("flat", "a").view_clip.shape == (36, 512)
    with pytest.raises(UserError, match=r"flat\.h5 .*imported"):
        (TEXT_CALLS | GAUSSIAN_CALLS)[call](maps)


def test_maps_that_record_no_encoder_refuse_queries(tmp_path):
    maps = write_single_viewpoint(tmp_path, {}, build_tokens(NO_GAUSSIANS, np.ones((1, 8))))
    with pytest.raises(UserError, match="names no encoder"):
        maps.query("a sofa")


def test_token_only_shards_match_instances_and_refuse_calls_that_need_gaussians(maps_directory, gsvln, tmp_path):
    assert gsvln("export", maps_directory, "--format=tokens", "--out", tmp_path)[0] == 0
    maps = Maps(tmp_path)
    assert [(match.name, match.object) for match in maps.query("a piano", top=3)] == [("piano", None)] * 3
    assert np.array_equal(TEXT_CALLS["scores"](maps), TEXT_CALLS["scores"](Maps(maps_directory)))
    assert np.array_equal(
        TEXT_CALLS["confidences"](maps) >= 0.5, TEXT_CALLS["confidences"](Maps(maps_directory)) >= 0.5
    )
    assert "no gaussians" in gsvln("objects", tmp_path)[2]
    for call in GAUSSIAN_CALLS.values():
        with pytest.raises(UserError, match="no gaussians"):
            call(maps)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda maps: maps.query(" "), "text must be a non-empty string, got ' '"),
        (lambda maps: maps.scores(["a bed"], "flat"), "text must be a non-empty string"),
        (lambda maps: maps.query("a bed", top=0), "top must be an integer >= 1, got 0"),
        (lambda maps: maps.query("a bed", names="bed"), "names must be a non-empty list of strings, got 'bed'"),
        (lambda maps: maps.objects("flat", []), "names must be a non-empty list"),
        (lambda maps: maps.render("flat", "a", width=64.5), "width must be an integer from 1 to 4096, got 64.5"),
        (lambda maps: maps.render("flat", "a", elevation=np.nan), "elevation must be a finite number"),
    ],
)
def test_an_invalid_argument_is_reported_with_its_value(call, message, maps_directory):
    with pytest.raises(UserError, match=message):
        call(Maps(maps_directory))


def test_a_ply_has_the_object_ids_of_the_object_list(maps_directory, gsvln, tmp_path):
    assert gsvln("export", maps_directory, "--objects", "--out", tmp_path / "flat.ply")[0] == 0
    vertices = PlyData.read(tmp_path / "flat.ply")["vertex"]
    piano = next(item for item in Maps(maps_directory).objects("flat") if item.name == "piano")
    is_piano_front = (np.abs(vertices["y"] + 2.4) < 0.01) & (np.abs(vertices["x"] - 2.75) < 0.7)
    assert set(vertices["object_id"][is_piano_front & (np.abs(vertices["z"] - 0.35) < 0.3)]) == {piano.id}


@pytest.mark.parametrize("content", [b"seat\ninstrument\n", b"\xef\xbb\xbfseat \r\n\r\ninstrument\r\nseat"])
def test_a_label_file_replaces_the_default_labels(maps_directory, gsvln, tmp_path, content):
    (tmp_path / "labels.txt").write_bytes(content)
    for text, expected_label in (("a chair", "seat"), ("a piano", "instrument")):
        output = gsvln("query", maps_directory, text, "--names", tmp_path / "labels.txt", "--json")[1]
        assert json.loads(output)[0]["name"] == expected_label


@pytest.mark.parametrize(("content", "cause"), [(b"\n \n", "has 0 labels"), ("café".encode("utf-16"), "not UTF-8")])
def test_an_invalid_label_file_is_refused(maps_directory, gsvln, tmp_path, content, cause):
    (tmp_path / "labels.txt").write_bytes(content)
    status, _, messages = gsvln("objects", maps_directory, "--names", tmp_path / "labels.txt")
    assert status == 1
    assert cause in messages


def test_an_unwritable_cache_does_not_change_the_objects(maps_directory, monkeypatch, tmp_path):
    expected_instances = [item.instances for item in Maps(maps_directory).objects("flat")]
    (tmp_path / "cache").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    assert [item.instances for item in Maps(maps_directory).objects("flat")] == expected_instances


def test_cached_label_embeddings_depend_on_the_encoder_config(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    write_tiny_clip(tmp_path, {}, {})
    config = ClipConfig(str(tmp_path))
    gelu_vectors = TextScorer(PretrainedModel(config)).embed_labels(["chair"])
    update_json(
        tmp_path / weights.CLIP_FILES[1], lambda value: {"model_cfg": value["model_cfg"] | {"quick_gelu": True}}
    )
    assert not np.array_equal(TextScorer(PretrainedModel(config)).embed_labels(["chair"]), gelu_vectors)


def test_cached_objects_follow_a_shard_overwritten_with_the_same_size_and_mtime(maps_directory, tmp_path):
    path = shutil.copytree(maps_directory, tmp_path / "maps") / "flat.h5"
    status = path.stat()
    original_x_m = Maps(path.parent).objects("flat")[0].low_m[0]
    with h5py.File(path, "r+") as file:
        file["positions_m"][:, 0] += 8
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert path.stat().st_size == status.st_size
    assert Maps(path.parent).objects("flat")[0].low_m[0] == pytest.approx(original_x_m + 8, abs=0.1)
