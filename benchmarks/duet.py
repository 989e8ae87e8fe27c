"""Runs a checkout of VLN-DUET with random weights, at the settings of its R2R script. It needs MatterSim."""

import contextlib
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
import transformers

from gsvln.navigator.data.episodes import Episode
from gsvln.navigator.model.text import InstructionTokenizer
from gsvln.shared.data import DataDirectory

DUET_BATCH_SIZE = 8
DUET_FLAGS = """--enc_full_graph --graph_sprels --fusion dynamic --max_instr_len 200 --optim adamW --image_feat_size 768
--feat_dropout 0.4 --aug none"""
DUET_MODEL_SETTINGS = {
    "max_action_steps": 100,
    "glocal_fuse": True,
    "update_lang_bert": True,
    "use_lang2visn_attn": False,
    "pred_head_dropout_prob": 0.1,
    "output_attentions": True,
}


class Workloads(NamedTuple):
    """Functions that process complete batches, and return the number of episodes."""

    inference: Callable[[], int]
    teacher_forcing: Callable[[], int]
    dagger: Callable[[], int]


def build_duet_workloads(
    checkout: Path, data: DataDirectory, episodes: list[Episode], tokenizer: InstructionTokenizer
) -> Workloads:
    """Build DUET's agent, and return workloads of one batch.

    Args:
        checkout: The root of a VLN-DUET checkout, which is added to `sys.path`.
        data: The directory of the connectivity graphs.
        episodes: R2R episodes.
        tokenizer: Encodes their instructions.
    """
    sys.path.insert(0, str(checkout / "map_nav_src"))
    if not torch.cuda.is_available():
        for patched_class in (torch.Tensor, torch.nn.Module):  # DUET calls `.cuda()` unconditionally.
            patch.object(patched_class, "cuda", lambda self, *_: self).start()
    agent = _build_agent(data, [_convert_episode(episode, data, tokenizer) for episode in episodes])

    @torch.no_grad()
    def run_inference() -> int:
        agent.feedback = "teacher"
        agent.loss = 0
        agent.vln_bert.eval()
        return len(agent.rollout(train_ml=1.0))

    def run_training_step(algorithm: str, rollout_count: int) -> int:
        agent.args.train_alg = algorithm
        agent.train(1)
        return rollout_count * DUET_BATCH_SIZE

    return Workloads(run_inference, lambda: run_training_step("imitation", 1), lambda: run_training_step("dagger", 2))


def _convert_episode(episode: Episode, data: DataDirectory, tokenizer: InstructionTokenizer) -> dict[str, Any]:
    return {
        "instr_id": episode.id,
        "path_id": episode.id,
        "scan": episode.scan,
        "path": [data.graph(episode.scan).viewpoints[node] for node in episode.path],
        "heading": episode.heading,
        "instruction": episode.instruction,
        "instr_encoding": tokenizer.encode_episode(episode),
    }


def _build_agent(data: DataDirectory, records: list[dict[str, Any]]) -> Any:
    """Build DUET's `GMapNavAgent` on `records`, with the same random view features at every viewpoint."""
    from models import model, vilmodel  # type: ignore[import-not-found]
    from r2r import agent, env, parser  # type: ignore[import-not-found]

    def build_random_model(arguments: SimpleNamespace, config: None) -> torch.nn.Module:
        settings = vars(arguments) | DUET_MODEL_SETTINGS
        with patch.object(vilmodel.GlocalTextPathNavCMT, "init_weights"):  # It predates transformers 5.
            return vilmodel.GlocalTextPathNavCMT(transformers.BertConfig(**settings, attn_implementation="eager"))

    view_features = np.random.default_rng(0).standard_normal((36, 768), dtype=np.float32)
    feature_store = SimpleNamespace(get_image_feature=lambda *_: view_features)
    with tempfile.TemporaryDirectory() as directory, contextlib.redirect_stdout(sys.stderr):
        for graph_path in map(data.get_graph_path, data.scan_ids):
            Path(directory, graph_path.name).symlink_to(graph_path.absolute())
        Path(directory, "scans.txt").write_text("\n".join(data.scan_ids))
        with patch.object(sys, "argv", ["duet", *DUET_FLAGS.split(), "--output_dir", directory]):
            arguments = parser.parse_args()
        environment = env.R2RNavBatch(feature_store, records, directory, DUET_BATCH_SIZE)
        with patch.object(model, "get_vlnbert_models", build_random_model):
            return agent.GMapNavAgent(arguments, environment)
