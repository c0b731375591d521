"""The processes that torchrun starts to train one run. One process alone is the same thing with nothing to do."""

import atexit
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from grounding_datasets.common.errors import UsageError
from grounding_datasets.common.progress import launched_rank
from grounding_encoders.hardware import choose_device
from grounding_encoders.layers import blocks_of

_LONGEST_WAIT = timedelta(days=1)  # The others wait while one rank caches images or scores a model.


@dataclass(frozen=True)
class Distributed:
    rank: int = 0
    world_size: int = 1
    hosts: Any = None  # a process group that does not touch the GPUs

    @property
    def is_main(self) -> bool:
        """Only the main rank writes."""
        return self.rank == 0

    def barrier(self) -> None:
        self.all_max(0)

    def all_max(self, value: int) -> int:
        """The largest of the ranks' values. Waits for every rank."""
        if self.world_size == 1:
            return value
        tensor = torch.tensor(int(value))
        dist.all_reduce(tensor, dist.ReduceOp.MAX, self.hosts)
        return int(tensor)

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """The sum over ranks, through which gradients flow back to every rank."""
        return tensor if self.world_size == 1 else _AllReduce.apply(tensor)

    def all_gather(self, local: Tensor, rows: slice, total_rows: int) -> Tensor:
        """Every rank's rows, with gradients. A sum of padded copies allows ranks to have unequal numbers."""
        return self.all_reduce(nn.functional.pad(local, (0, 0, rows.start, total_rows - rows.stop)))

    def wrap(self, network: nn.Module, method: str) -> nn.Module:
        """The network to call so that gradients are averaged over the ranks."""
        if self.world_size == 1 or not any(parameter.requires_grad for parameter in network.parameters()):
            return network
        if method == "ddp":
            return nn.parallel.DistributedDataParallel(network, find_unused_parameters=True)
        mesh = init_device_mesh(next(network.parameters()).device.type, (self.world_size,))
        for parameter in network.parameters():
            parameter.data = torch.atleast_1d(parameter.data)  # A scalar cannot be sharded.
        for module in (*blocks_of(network), network):
            fully_shard(module, mesh=mesh)
        return network


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: Tensor) -> Tensor:
        total = tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return _AllReduce.apply(gradient)


def full_tensor(tensor: Tensor) -> Tensor:
    """A sharded tensor put together, or any other as it is. Every rank must call it."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def shaped_like(parameter: Any, values: Tensor) -> Tensor:
    """`values` in the parameter's shape, and sharded if it is."""
    values = values.reshape(parameter.shape)
    if not isinstance(parameter, DTensor):
        return values
    return distribute_tensor(values, parameter.device_mesh, parameter.placements, src_data_rank=None)


@contextmanager
def all_weights_present(network: Any) -> Iterator[None]:
    """Unshard an FSDP network, to use its parts outside its forward pass. Its blocks gather their own weights."""
    if isinstance(network, FSDPModule):
        network.unshard()
    yield
    if isinstance(network, FSDPModule):
        network.reshard()


@cache
def join(device_name: str) -> tuple[Distributed, str]:
    """This process's rank, and the device that it should use."""
    rank, world_size = launched_rank()
    if world_size == 1:
        return Distributed(), device_name
    device = choose_device(device_name)
    if device.type == "mps" or device.index is not None:
        raise UsageError(f"The processes of torchrun cannot share the device {device}. Set device to cuda or cpu.")
    if device.type == "cuda":
        device = choose_device(f"cuda:{os.environ['LOCAL_RANK']}")
        torch.cuda.set_device(device)
    if not dist.is_initialized():
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        atexit.register(dist.destroy_process_group)
    return Distributed(rank, world_size, dist.new_group(backend="gloo", timeout=_LONGEST_WAIT)), str(device)
