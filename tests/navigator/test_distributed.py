"""Tests of the collective operations of data-parallel training."""

import torch
import torch.distributed as dist
from torch import multiprocessing

from gsvln.navigator.training.distributed import DistributedContext

INPUTS = torch.arange(21.0).view(7, 3)
WORLD_SIZE = 2


def compute_gradients(context: DistributedContext):
    torch.manual_seed(0)
    model = torch.nn.Linear(3, 2)
    local_inputs = INPUTS[context.get_local_rows(len(INPUTS))]
    model(local_inputs).square().sum().backward()
    context.sum_gradients(list(model.parameters()))
    return [parameter.grad for parameter in model.parameters()]


def run_worker(rank, store_path):
    dist.init_process_group("gloo", f"file://{store_path}", rank=rank, world_size=WORLD_SIZE)
    context = DistributedContext.from_process_group()
    assert context.gather_objects(rank) == [0, 1]
    torch.testing.assert_close(compute_gradients(context), compute_gradients(DistributedContext()))
    dist.destroy_process_group()


def test_two_ranks_compute_the_gradients_of_the_global_batch(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    multiprocessing.spawn(run_worker, (tmp_path / "store",), WORLD_SIZE)
