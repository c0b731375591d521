"""Every choice that depends on the machine."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from grounding_datasets.common.errors import UsageError

_MOST_COPIED_BYTES = 2e9


def choose_device(name: str = "auto") -> torch.device:
    available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if name == "auto":
        name = next(kind for kind, present in available.items() if present)
    kind, _, number = name.partition(":")
    if not available.get(kind) or (number and not (number.isdigit() and int(number) < torch.cuda.device_count())):
        usable = ", ".join(kind for kind, present in available.items() if present)
        raise UsageError(f"There is no device '{name}' here. Choose from: auto, {usable}.")
    return torch.device(name)


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


def training_dtype(lm: Any, precision: str) -> torch.dtype:
    return choose_dtype(precision, lm.device, lm.get_output_embeddings().in_features)


def choose_dtype(precision: str, device: torch.device, width: int) -> torch.dtype:
    if precision == "auto":
        precision = "bf16" if _bf16_is_faster(device, width) else "fp32"
    return torch.bfloat16 if precision == "bf16" else torch.float32


def _bf16_is_faster(device: torch.device, width: int) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    # On a CPU, narrow layers spend more on the casts than they save in the products.
    return device.type == "cpu" and width >= 256 and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def send(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """To the device, without waiting for the work that it has queued."""
    tensor = torch.as_tensor(values)
    if device.type != "cuda":
        return tensor.to(device)
    with torch.cuda.device(device):
        return tensor.pin_memory().to(device, non_blocking=True)


def autocast(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[Any]:
    return torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16)


def seed_generators(seed: int, device: torch.device) -> None:
    """`torch.manual_seed` for one device: quick enough to call at every step."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda.manual_seed(seed)
    elif device.type == "mps":
        torch.mps.manual_seed(seed)


def forked_generators(device: torch.device) -> AbstractContextManager[Any]:
    """Put the caller's random state back when the block ends."""
    if device.type == "cpu":
        return torch.random.fork_rng([])
    return torch.random.fork_rng([device], device_type=device.type)


@contextmanager
def cpu_threads(count: int | None) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count or before)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def tune_for_inference(model: nn.Module) -> None:
    """Send fp32 linear layers through oneDNN where that beats torch's default, on a model that is ours alone.

    With AVX-512 it can be three times as fast. With AVX2 it gains only on layers as wide as a vocabulary. The kernels
    hold copies of the weights, which therefore must not change.
    """
    _fuse(list(model.modules()))


def fuse_frozen_layers(model: nn.Module) -> None:
    """The same for the layers that do not train. Gradients pass through them, at the cost of one more copy."""
    frozen = [layer for layer in model.modules() if not any(each.requires_grad for each in layer.parameters())]
    if sum(each.nbytes for each in model.parameters()) <= _MOST_COPIED_BYTES:
        _fuse(frozen)


def _fuse(layers: list[nn.Module]) -> None:
    narrowest = {"AVX512": 256, "AVX2": 16_384}.get(torch.backends.cpu.get_cpu_capability())
    if narrowest and torch.backends.mkldnn.is_available():
        use_onednn(layers, narrowest)


def use_onednn(layers: Iterable[Any], narrowest: int) -> None:
    for layer in layers:
        if type(layer) in (nn.Linear, Conv1D) and layer.weight.device.type == "cpu":
            weight = layer.weight.detach().T if isinstance(layer, Conv1D) else layer.weight.detach()
            if len(weight) >= narrowest:
                layer.forward = FusedLinear(weight, layer.bias)


def remove_fused_kernels(model: nn.Module) -> dict[nn.Module, Any]:
    """Undo `tune_for_inference`. Returns what each layer had."""
    fused = [layer for layer in model.modules() if isinstance(layer.forward, FusedLinear)]
    return {layer: vars(layer).pop("forward") for layer in fused}


@contextmanager
def without_fused_kernels(model: nn.Module) -> Iterator[None]:
    """Use torch's own layers for a while. The block must leave their weights as they were."""
    kernels = remove_fused_kernels(model)
    try:
        yield
    finally:
        for layer, kernel in kernels.items():
            layer.forward = kernel


class FusedLinear:
    """A linear map whose weights are fixed, and packed for oneDNN."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self.weight, self.bias = weight, None if bias is None else bias.detach()
        self.packed = torch.ops.mkldnn._reorder_linear_weight(weight)

    @cached_property
    def transposed(self) -> "FusedLinear":
        return FusedLinear(self.weight.T, None)

    def __call__(self, inputs: Tensor) -> Tensor:
        if inputs.requires_grad and torch.is_grad_enabled():
            return _ThroughFusedLinear.apply(inputs, self)
        return torch.ops.mkldnn._linear_pointwise(inputs, self.packed, self.bias, "none", [], "")


class _ThroughFusedLinear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, linear: FusedLinear) -> Tensor:
        context.linear = linear
        return linear(inputs)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return context.linear.transposed(gradient.contiguous()), None
