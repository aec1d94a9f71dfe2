"""Style layers under DDP and `fully_shard`."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from advstyle import AdvStyle
from advstyle.layers.distributed import add_zero_gradients

WORLD_SIZE = 3  # Σ has two rows, so one shard is empty.


def train_model(model, rank):
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    torch.manual_seed(rank)
    with torch.no_grad():  # A non-finite batch on one rank must defer the initialization on all ranks.
        model(torch.full((4, 3, 6, 6), torch.inf if rank == 1 else 1.0))
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.randn(4, 3, 6, 6)).square().mean().backward()
        optimizer.step()


def compare_fsdp_with_ddp(rank, store_uri):
    dist.init_process_group("gloo", init_method=store_uri, rank=rank, world_size=WORLD_SIZE)
    torch.manual_seed(0)
    replicated = nn.Sequential(nn.Conv2d(3, 4, 3), AdvStyle(4, p=1, dsu_share=0, strength=None), nn.Conv2d(4, 2, 1))
    sharded = copy.deepcopy(replicated)
    fully_shard(sharded, mesh=init_device_mesh("cpu", (WORLD_SIZE,)), reshard_after_forward=True)
    train_model(nn.parallel.DistributedDataParallel(replicated), rank)
    train_model(sharded, rank)
    assert replicated[1].sigma.min() > 0.01
    torch.testing.assert_close(sharded[1].sigma.full_tensor(), replicated[1].sigma)
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.slow
def test_sigma_initialization_under_fsdp_matches_ddp(tmp_path):
    arguments = ((tmp_path / "store").as_uri(),)
    torch.multiprocessing.start_processes(compare_fsdp_with_ddp, arguments, WORLD_SIZE, start_method="spawn")


def test_add_zero_gradients_reaches_parameters_and_allows_in_place_operations():
    x = torch.tensor([-1.0, 2.0], requires_grad=True)
    scale = torch.ones(3, requires_grad=True)
    add_zero_gradients(x * 2, [scale]).relu_().sum().backward()
    assert x.grad.tolist() == [0, 2]
    assert scale.grad.tolist() == [0, 0, 0]
