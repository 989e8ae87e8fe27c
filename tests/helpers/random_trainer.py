"""A trainer with random weights, on a generated scan whose degrees, paths and instructions vary as R2R's do."""

import tempfile
from pathlib import Path

import numpy as np
import torch
from scipy.spatial import Delaunay

from gsvln.navigator.agent import Navigator
from gsvln.navigator.config import NavigatorConfig
from gsvln.navigator.data.episodes import Episode
from gsvln.navigator.environment.tasks import TASKS
from gsvln.navigator.evaluation.metrics import Scorer
from gsvln.navigator.model.policy import Policy
from gsvln.navigator.model.text import InstructionTokenizer, TextEncoder
from gsvln.navigator.runs.directory import RunDirectory
from gsvln.navigator.training.distributed import DistributedContext
from gsvln.navigator.training.trainer import Trainer
from gsvln.shared.data import DataDirectory
from gsvln.shared.graphs import Graph
from gsvln.shared.store import TierData, write_shard
from gsvln.shared.store.directory import get_shard_path
from tests.helpers.synthetic import make_random_tokens

NODE_COUNT = 120
MAX_DEGREE = 13
MAX_EDGE_M = 3.2
EPISODE_COUNT = 2349  # the size of R2R's val_unseen
WORD_COUNT = 2000
FEATURE_DIM = 512


def make_random_trainer(config: NavigatorConfig, device: torch.device) -> Trainer:
    """Build an R2R trainer for `config` on `device`, without any data or pretrained model.

    Its run directory is deleted on return, so it supports `train_step` and inference, but not `train`.
    """
    rng = np.random.default_rng(0)
    task = TASKS["r2r"]
    graph = _sample_graph(rng)
    with tempfile.TemporaryDirectory() as temporary_path:
        directory = Path(temporary_path)
        tokens = [make_random_tokens(rng, int(rng.integers(40, 129)), FEATURE_DIM) for _ in graph.viewpoints]
        shard_path = get_shard_path(directory, graph.scan)
        write_shard(shard_path, graph.scan, graph.viewpoints, graph.positions_m, TierData({}, tokens))
        _write_text_model(directory)
        torch.manual_seed(0)
        policy = Policy(TextEncoder(directory, config.model, pretrained=False), config.model, task, FEATURE_DIM)
        tokenizer = InstructionTokenizer(directory)
        _ = tokenizer.tokenizer  # It loads lazily, and its file is about to be deleted.
        navigator = Navigator.from_maps(policy, tokenizer, [graph], directory, device)
    episodes = _sample_episodes(graph, rng)
    scorer = Scorer(DataDirectory(directory), task)
    return Trainer(RunDirectory(directory), navigator, config, episodes, [], episodes, scorer, DistributedContext())


def _sample_graph(rng: np.random.Generator) -> Graph:
    """Sample nodes on one floor, and connect them by the short edges of their Delaunay triangulation."""
    points_m = rng.uniform(0, 22, (NODE_COUNT, 2))
    world_from_camera = np.tile(np.eye(4), (NODE_COUNT, 1, 1))
    world_from_camera[:, :2, 3] = points_m
    distances_m = np.linalg.norm(points_m[:, None] - points_m, axis=-1)
    triangles = Delaunay(points_m).simplices
    adjacent = np.zeros((NODE_COUNT, NODE_COUNT), bool)
    adjacent[triangles, np.roll(triangles, 1, 1)] = True
    adjacent &= distances_m < MAX_EDGE_M
    # The maximum degree sets the padding of the candidates, so node 0 is given R2R's.
    adjacent[0] = False
    adjacent[:, 0] = False
    adjacent[0, distances_m[0].argsort()[1 : 1 + MAX_DEGREE]] = True
    return Graph("house", tuple(map(str, range(NODE_COUNT))), world_from_camera, adjacent | adjacent.T)


def _sample_episodes(graph: Graph, rng: np.random.Generator) -> list[Episode]:
    """Sample shortest paths of 5 to 7 nodes, with random instructions of log-normal length."""
    endpoints = np.argwhere(np.isfinite(graph.distances_m)).tolist()
    paths = [tuple(graph.find_shortest_path(start, goal)) for start, goal in endpoints]
    paths = [path for path in paths if 5 <= len(path) <= 7]
    lengths = rng.lognormal(np.log(28), 0.45, EPISODE_COUNT).astype(int).clip(3, 160)
    instructions = [" ".join(f"w{word}" for word in rng.integers(WORD_COUNT, size=length)) for length in lengths]
    return [
        Episode(str(index), graph.scan, instruction, paths[rng.integers(len(paths))], rng.uniform(0, 6))
        for index, instruction in enumerate(instructions)
    ]


def _write_text_model(directory: Path) -> None:
    """Write the configuration and tokenizer of a text model of MiniLM's shape, without weights."""
    import transformers
    from tokenizers import BertWordPieceTokenizer

    transformers.BertConfig(hidden_size=384, intermediate_size=1536).save_pretrained(directory)
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "left", "right"]
    words += [f"w{index}" for index in range(WORD_COUNT)]
    BertWordPieceTokenizer({word: index for index, word in enumerate(words)}).save(str(directory / "tokenizer.json"))
