"""Maps that 0.4.0 and earlier stitched from raw depth are reported as stale, and rebuilt."""

import json
import shutil
from pathlib import Path

import pytest

from gsvln.preprocess.sources import layouts
from gsvln.shared.errors import UserError
from gsvln.shared.records import TIERS
from gsvln.shared.staleness import STITCHING_KEY, has_stale_stitching
from gsvln.shared.store import Shard, TierData, write_shard
from tests.helpers.map_job import ALL_STAGES

RELEASED_PROJECT = Path(__file__).parents[1] / "released" / "project-0.4.0"


def remove_stitching_version(path):
    """Rewrite a shard with the notes that 0.4.0 would have given it."""
    with Shard(path) as shard:
        tiers = []
        for tier in shard.tiers:
            notes = shard.read_notes(tier)
            for note in notes:
                note["inputs"].pop(STITCHING_KEY, None)
            records = [shard.read_record(TIERS[tier], viewpoint) for viewpoint in shard.viewpoints]
            tiers.append(TierData(shard.read_settings(tier), records, notes))
    write_shard(path, shard.scan, shard.viewpoints, shard.positions_m, *tiers, as_given=shard.as_given)


def test_info_lists_the_stale_scans_of_a_released_project(gsvln, tmp_path):
    maps = shutil.copytree(RELEASED_PROJECT / "maps", tmp_path / "maps")
    status, output, messages = gsvln("info", maps, "--json")
    assert status == 0
    assert json.loads(output)["stale_scans"] == ["house0", "house1"]
    assert messages.count("gsvln maps --rebuild") == 1


def test_maps_warns_about_stale_shards_whose_images_are_gone(gsvln, tmp_path):
    project = shutil.copytree(RELEASED_PROJECT, tmp_path / "project")
    status, _, messages = gsvln("maps", "--data", project / "data", "--out", project / "maps")
    assert status == 0
    assert "contains stale maps" in messages


def test_stale_shards_are_refused_until_they_are_rebuilt(job, gsvln):
    remove_stitching_version(job.shard)
    with pytest.raises(UserError, match=r"stale.*--rebuild"):
        job.run_build()
    assert job.run_build(rebuild=True) == {0: ALL_STAGES, 1: ALL_STAGES}
    assert job.run_build() == {}
    assert json.loads(gsvln("info", job.maps, "--json")[1])["stale_scans"] == []


@pytest.mark.parametrize(
    "name", [layouts.get_prepared_depth_name("v"), "v/depth.png", layouts.list_raw_colour_names("v")[0]]
)
def test_maps_from_other_layouts_are_not_stale(name):
    assert not has_stale_stitching({name: "0123", "pose": "4567"})
