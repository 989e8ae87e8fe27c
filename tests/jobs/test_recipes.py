"""The diffs of docs/extending.md, applied to a copy of the code."""

import gzip
import json
import re
import shutil
import subprocess
import sys

import pytest
import transformers

from gsvln.shared import weights
from gsvln.shared.files import read_json
from gsvln.shared.store import Shard
from gsvln.shared.version import PACKAGES, ROOT
from tests.helpers.fakes import TINY_TRAIN_FLAGS

RUN_WITHOUT_RAY = """
import sys
from gsvln.jobs import cli
from gsvln.jobs.cluster import maps
from gsvln.preprocess.worker import MapWorker

maps.make_ray_executor = lambda *_: lambda tasks, spec: MapWorker(spec, "cpu", 1).run_tasks(tasks)
sys.exit(cli.main())
"""
TINY_TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.fixture
def apply_recipe(tmp_path):
    """A function that applies a recipe, and returns a function that runs the patched code's CLI."""

    def apply_diff(title):
        code = tmp_path / "code"
        for name in ("gsvln", *PACKAGES):
            shutil.copytree(ROOT / name, code / name, symlinks=True)
        section = (ROOT / "docs" / "extending.md").read_text().partition(f"## {title}\n")[2]
        _, *files = re.split(r"(?m)^--- ", section.split("```")[1])
        assert 1 <= len(files) <= 2
        for name, _, hunks in (file.partition("\n") for file in files):
            text = (code / name).read_text() if (code / name).exists() else ""
            for lines in (hunk.splitlines(keepends=True) for hunk in hunks.split("@@\n")):
                old, new = (
                    "".join(line[1:] for line in lines if line[0] != excluded_prefix) for excluded_prefix in "+-"
                )
                assert text.count(old) == 1
                text = text.replace(old, new)
            (code / name).write_text(text)

        def run_command(*arguments, status=0):
            line = [sys.executable, "-c", RUN_WITHOUT_RAY, *map(str, arguments)]
            process = subprocess.run(line, cwd=code, capture_output=True, text=True, check=False)
            assert process.returncode == status, process.stderr
            return process.stdout + process.stderr

        return run_command

    return apply_diff


@pytest.mark.slow
def test_the_level_recipe_pools_trains_and_keeps_earlier_runs(apply_recipe, houses, house_maps, mapped_run, tmp_path):
    run_patched = apply_recipe("Add a level")
    maps = shutil.copytree(house_maps, tmp_path / "maps")
    evaluate_earlier_run = ["eval", "--run", shutil.copytree(mapped_run, tmp_path / "earlier"), "--maps", maps]
    train = [
        "train",
        "--data",
        houses.data,
        "--maps",
        maps,
        "--run",
        tmp_path / "run",
        *TINY_TRAIN_FLAGS,
        "--model.levels=near",
    ]
    error_message = run_patched(*train, status=1)
    assert "before maps had near_features" in error_message
    assert "damaged" not in error_message
    assert "Viewpoints built now: 24" in run_patched("maps", "--data", houses.data, "--out", maps)
    assert "is trained" in run_patched(*train)
    assert "not the run's own" not in run_patched(*evaluate_earlier_run)


@pytest.mark.slow
def test_the_encoder_recipe_builds_queryable_maps(apply_recipe, job, tmp_path):
    run_patched = apply_recipe("Add an encoder")
    model = tmp_path / "model"
    towers = {"text_config": TINY_TOWER, "vision_config": TINY_TOWER | {"image_size": 32, "patch_size": 8}}
    transformers.SiglipModel(transformers.SiglipConfig(**towers)).save_pretrained(model)
    tokenizer = weights.find_weights(weights.MINILM, weights.TEXT_FILES).path.with_name("tokenizer.json")
    transformers.PreTrainedTokenizerFast(tokenizer_file=str(tokenizer), pad_token="[PAD]").save_pretrained(model)
    run_patched(
        "maps", "--data", job.data, "--out", job.maps, "--clip.kind=siglip", f"--clip.model={model}", "--rebuild"
    )
    with Shard(job.shard) as shard:
        assert shard.tokens(job.viewpoints[0]).view_clip.shape == (36, 32)
    assert job.viewpoints[0] in run_patched("query", job.maps, "a wall", "--viewpoint", job.viewpoints[0])


@pytest.mark.slow
def test_the_segmenter_recipe_builds_maps(apply_recipe, job, tmp_path):
    run_patched = apply_recipe("Add a segmenter")
    model = tmp_path / "model"
    transformers.SegformerForSemanticSegmentation(transformers.SegformerConfig(num_labels=9)).save_pretrained(model)
    flags = "--segment.kind=segformer", f"--segment.model={model}", "--rebuild"
    run_patched("maps", "--data", job.data, "--out", job.maps, *flags)
    with Shard(job.shard) as shard:
        assert shard.read_settings("tokens")["segment"]["kind"] == "segformer"
        assert len(shard.tokens(job.viewpoints[0]).instance_features) > 1


@pytest.mark.slow
def test_the_task_recipe_trains_and_evaluates(apply_recipe, data, noise_maps, tmp_path):
    run_patched = apply_recipe("Add a task")
    counts = {}
    for split in ("train", "val_unseen"):
        records = [
            record | {"instruction_id": index, "language": "en-US", "instruction": record["instructions"][0]}
            for index, record in enumerate(read_json(data / "annotations" / f"R2R_{split}.json"))
        ]
        lines = "\n".join(json.dumps(record) for record in [*records, records[0] | {"language": "hi-IN"}])
        (data / "annotations" / f"rxr_{split}_guide.jsonl.gz").write_bytes(gzip.compress(lines.encode()))
        counts[split] = len(records)
    assert "R4R" not in run_patched(
        "train", "--data", data, "--maps", noise_maps, "--run", tmp_path / "run", "--task=rxr", *TINY_TRAIN_FLAGS
    )
    run_patched("eval", "--run", tmp_path / "run")
    assert len(read_json(tmp_path / "run" / "val_unseen.json")) == counts["val_unseen"]
