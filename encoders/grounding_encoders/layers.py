"""What can be done to any tower's stack of blocks: freezing, recomputing, compiling and dropping patches."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from grounding_datasets.common.errors import UsageError, reason


def blocks_of(network: nn.Module) -> list[nn.Module]:
    """A network's blocks: the members, in order, of its outermost lists of like modules."""
    members = list(network.children())
    alike = len({type(member) for member in members}) == 1 and all(list(member.children()) for member in members)
    if isinstance(network, nn.ModuleList | nn.Sequential) and alike:
        return members
    return [block for member in members for block in blocks_of(member)]


@contextmanager
def results_of(modules: list[nn.Module]) -> Iterator[list[Any]]:
    """Record what the modules return, in the order of the calls."""
    results: list[Any] = []
    with ExitStack() as stack:
        for module in modules:
            stack.enter_context(module.register_forward_hook(lambda _, __, result: results.append(result)))
        yield results


def states_in(result: Any) -> Tensor:
    """The hidden states in a block's result, which may be a tuple that starts with them."""
    return result if isinstance(result, Tensor) else result[0]


def freeze_first(network: nn.Module, count: int, run: Callable[[], object]) -> None:
    """Freeze `count` blocks and all that feeds them, as found from the graph of `run`."""
    blocks = blocks_of(network)
    if count > len(blocks):
        raise UsageError(f"Cannot freeze {count} layers of a tower that has {len(blocks)}. Freeze fewer.")
    with results_of([blocks[count - 1]]) as results:
        run()
    parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
    gradients = torch.autograd.grad(states_in(results[0]).sum(), parameters, allow_unused=True)
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.requires_grad_(gradient is None)
    for block in blocks[:count]:
        block.requires_grad_(False)


def hold_frozen_statistics(network: nn.Module) -> None:
    for module in network.modules():
        if isinstance(module, nn.BatchNorm2d) and module.affine and not module.weight.requires_grad:
            module.eval()


def rerun_in_backward(network: nn.Module) -> None:
    for block in blocks_of(network):
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)


def compile_blocks(network: nn.Module) -> None:
    """Compile block by block. Blocks of one kind share their code, so depth costs no compiling time."""
    for block in blocks_of(network):
        block.compile(dynamic=True)


def drop_patches(network: nn.Module, share: float, run: Callable[[], object]) -> None:
    """Patch dropout: in training, the first block gets a random part of each image's patches, with their positions."""

    def keep_some(block: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...] | None:
        if not block.training:
            return None
        tokens, *others = arguments
        count, length, width = tokens.shape
        leading = length - int(length**0.5) ** 2  # class and register tokens
        order = torch.rand(count, length, device=tokens.device)
        order[:, :leading] = torch.arange(-leading, 0, device=tokens.device)
        survivors = order.argsort(1)[:, : leading + max(1, round((length - leading) * (1 - share)))]
        return tokens.gather(1, survivors.unsqueeze(-1).expand(-1, -1, width)), *others

    try:
        blocks_of(network)[0].register_forward_pre_hook(keep_some)
        with torch.no_grad():
            network.train()
            run()
    except (ValueError, RuntimeError, IndexError, AssertionError) as error:
        raise UsageError(
            f"This vision tower cannot drop patches ({reason(error)}). Use a plain ViT, or set train.patch_dropout=0."
        ) from error
    finally:
        network.eval()
