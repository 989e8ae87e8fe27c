"""`gsvln doctor` reports every problem once, and forecasts the maps job."""

import re
import shutil

from PIL import Image

from gsvln.preprocess.sources import layouts
from gsvln.shared.files import read_json, write_json
from tests.helpers.fakes import LIGHT_MAP_FLAGS


def test_valid_inputs_get_a_forecast(houses, worker, trained, gsvln):
    status, output, _ = gsvln("doctor", "--data", houses.data, *LIGHT_MAP_FLAGS)
    viewpoint_count = sum(len(houses.graph(scan).viewpoints) for scan in houses.scan_ids)
    assert status == 0
    assert "problem:" not in output
    assert re.search(rf"forecast: {viewpoint_count} viewpoints.* hours.* GB", output)


def truncate_file(path, removed_byte_count):
    path.write_bytes(path.read_bytes()[:-removed_byte_count])


def test_one_pass_reports_every_problem_once(houses, house_maps, gsvln, tmp_path):
    data_directory = shutil.copytree(houses.data, tmp_path / "data")
    maps_directory = shutil.copytree(house_maps, tmp_path / "maps")
    first_viewpoint, second_viewpoint, *_ = houses.graph("house0").viewpoints

    scan_directory = data_directory / "scans" / "house0"
    missing_name, corrupt_name, eight_bit_name = layouts.list_raw_depth_names(first_viewpoint)[:3]
    (scan_directory / missing_name).unlink()
    content = bytearray((scan_directory / corrupt_name).read_bytes())
    content[len(content) // 2] ^= 1
    (scan_directory / corrupt_name).write_bytes(content)
    Image.new("L", (320, 256)).save(scan_directory / eight_bit_name)
    truncated_name = layouts.list_raw_colour_names(second_viewpoint)[2]
    truncate_file(scan_directory / truncated_name, 2000)
    conf_path = scan_directory / layouts.get_conf_name("house0")
    conf_path.write_text(conf_path.read_text().replace(f"{second_viewpoint}_d2_5", "other"))

    annotation_directory = data_directory / "annotations"
    split_path = annotation_directory / "R2R_val_seen.json"
    write_json(split_path, [read_json(split_path)[0] | {"path": [first_viewpoint, "unknown"]}])
    (annotation_directory / "REVERIE_train.json").unlink()
    (annotation_directory / "BBox" / f"house0_{first_viewpoint}.json").write_text("{")

    (maps_directory / "house0.h5").unlink()
    truncate_file(maps_directory / "house1.h5", 100)

    path_flags = ["--data", data_directory, "--maps", maps_directory]
    status, output, _ = gsvln("doctor", *path_flags, *LIGHT_MAP_FLAGS, "--clip.model", tmp_path, "--no-forecast")
    assert status == 1
    problems = [line for line in output.splitlines() if line.startswith("problem: ")]
    for expected in (
        f"{missing_name} is missing",
        f"{corrupt_name} is truncated or corrupt",
        f"{eight_bit_name} is not a 16-bit",
        f"{truncated_name} is truncated",
        "house0.conf has no pose",
        "R2R_val_seen.json: record 1",
        "no REVERIE_train.json",
        f"{first_viewpoint}.json is not valid",
        "house0.h5 is missing",
        "house1.h5 is damaged",
        "open_clip_model.safetensors is missing",
    ):
        assert sum(expected in problem for problem in problems) == 1, expected
