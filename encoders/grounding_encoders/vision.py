"""Vision towers from transformers, timm and open_clip behind one interface: uint8 pixels in, tokens out."""

import inspect
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from grounding_datasets.common.errors import GroundingError, UsageError
from grounding_encoders.colors import COLOR_BINS, color_histogram
from grounding_encoders.hub import build_config, load_config, load_pretrained, loading

# How transformers' towers are fed. A stored run keeps the version that its bridge was trained on. Version 1 took size
# and statistics from the processor's file alone, and a tower's first token for its summary.
FEEDING_VERSION = 2
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
# Words in the names of towers that were trained with captions.
_READ_CAPTIONS = re.compile(r"clip|siglip|blip|aimv2|flava|(?<![a-z])(align|coca|eva|pe)(?![a-z])", re.IGNORECASE)


@dataclass
class Backbone:
    network: nn.Module
    run: Callable[[Any, Tensor], tuple[Tensor, Tensor]]  # (network, pixels) -> pooled [n, w], patches [n, p, w']
    image_size: int
    mean: Sequence[float]
    std: Sequence[float]
    identity: str  # whatever tells how it was trained
    revised: bool = False  # whether version 1 fed it otherwise


class Preprocessing(NamedTuple):
    size: int
    mean: Sequence[float]  # of red, green and blue, from 0 to 1
    std: Sequence[float]
    blue_first: bool = False


def normalized(pixels: Tensor, mean: Tensor, std: Tensor) -> Tensor:
    """[images, size, size, 3] as float [images, 3, size, size]. Reordering the bytes first is the quickest way."""
    return pixels.permute(0, 3, 1, 2).clone(memory_format=torch.contiguous_format).float().sub_(mean).div_(std)


class VisionTower(nn.Module):
    """Returns [images, tokens, width]: a pooled summary, the patches, and with `colors` their histogram."""

    mean: Tensor
    std: Tensor

    def __init__(self, backbone: Backbone, pretrained: bool, grid: int | None, colors: bool = False) -> None:
        super().__init__()
        self.grid, self.colors = grid, colors
        self.network, self._run, self.image_size = backbone.network, backbone.run, backbone.image_size
        self.text_supervised = pretrained and _READ_CAPTIONS.search(backbone.identity) is not None
        self.register_buffer("mean", torch.tensor(backbone.mean).view(-1, 1, 1) * 255)
        self.register_buffer("std", torch.tensor(backbone.std).view(-1, 1, 1) * 255)
        if backbone.revised:  # It changes the tower's digest, so that features cached by version 1 are not reused.
            self.register_buffer("feeding_version", torch.tensor([FEEDING_VERSION]))
        with torch.no_grad():
            self.token_count, self.width = self.eval()(torch.zeros(1, self.image_size, self.image_size, 3)).shape[1:]

    def forward(self, pixels: Tensor) -> Tensor:  # [images, size, size, 3]
        pooled, patches = self._run(self.network, normalized(pixels, self.mean, self.std))
        if patches.ndim == 4:  # a convolutional map, [images, width, rows, columns]
            patches = patches.flatten(2).transpose(1, 2)
        if self.grid:
            side = math.isqrt(patches.shape[1])  # Class and register tokens come first.
            square = patches[:, -side * side :].transpose(1, 2).unflatten(2, (side, side))
            patches = nn.functional.adaptive_avg_pool2d(square, self.grid).flatten(2).transpose(1, 2)
        if pooled.shape[-1] != patches.shape[-1]:
            pooled = patches.mean(1)
        tokens = [pooled.unsqueeze(1), patches]
        if self.colors:
            if (room := patches.shape[-1] - COLOR_BINS) < 0:
                raise UsageError(f"model.vision.colors needs a tower at least {COLOR_BINS} wide. Set it to false.")
            tokens.append(nn.functional.pad(color_histogram(pixels), (0, room)).unsqueeze(1))
        return torch.cat(tokens, dim=1)


def _stated_preprocessing(name: str | None, config: Any) -> Preprocessing:
    """What the processor's file says, or else the usual values."""
    from transformers.image_processing_base import ImageProcessingMixin

    stated = ImageProcessingMixin.get_image_processor_dict(name)[0] if name else {}
    size = stated.get("crop_size") or stated.get("size") or getattr(config, "image_size", 224)
    side = size if isinstance(size, int) else size.get("height") or size["shortest_edge"]
    return Preprocessing(side, stated.get("image_mean", IMAGENET_MEAN), stated.get("image_std", IMAGENET_STD))


def _measured_preprocessing(name: str, stated: Preprocessing) -> Preprocessing:
    """What the tower's processor really does, seen on a black, a white and a red image."""
    from PIL import Image
    from transformers import AutoImageProcessor

    processor = AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    images = [Image.new("RGB", (stated.size, stated.size), color) for color in ("black", "white", "red")]
    pixels = processor(images, return_tensors="pt")["pixel_values"].double()
    rows, columns = pixels.shape[2:]
    black, white, red = pixels[:, :, rows // 2, columns // 2]
    blue_first = bool((red - black).abs().argmax() == 2)
    if blue_first:
        black, white = black.flip(0), white.flip(0)
    std = 1 / (white - black)
    measured = Preprocessing(rows, (-black * std).tolist(), std.tolist(), blue_first)
    # The stated figures are exact, and the tower's digest covers them.
    pairs = (measured.mean, stated.mean), (measured.std, stated.std)
    if all(torch.allclose(torch.tensor(found), torch.tensor(given).float(), atol=1e-4) for found, given in pairs):
        return measured._replace(mean=stated.mean, std=stated.std)
    return measured


def _from_transformers(
    name: str | None, pretrained: bool, size: int | None, options: dict[str, Any], version: int
) -> Backbone:
    from transformers import AutoModel

    if name and pretrained:
        network = load_pretrained(AutoModel, name, optional=("pooler.",))
    else:
        config = load_config(name, **options) if name else build_config(options)
        network = AutoModel.from_config(config, dtype=torch.float32)
    identity = f"{Path(name or '').name} {network.config.model_type}"
    network = getattr(network, "vision_model", network)
    if network.config.model_type in ("vit", "deit"):
        network.pooler = None  # Their checkpoints do not train it.
    if getattr(network.config, "mask_ratio", 0):
        network.config.mask_ratio = 0.0
    stated = _stated_preprocessing(name, network.config)
    fed = _measured_preprocessing(name, stated) if name and version > 1 else stated
    size = size or fed.size
    resizes = "interpolate_pos_encoding" in inspect.signature(network.forward).parameters
    extra = {"interpolate_pos_encoding": True} if resizes and size != fed.size else {}
    shuffles = network.config.model_type == "vit_mae" and version > 1

    def read(network: Any, pixels: Tensor) -> tuple[Tensor | None, Tensor]:
        order = {}
        if shuffles:  # It sorts its patches by this noise, even when it masks none.
            count = (size // network.config.patch_size) ** 2
            order["noise"] = torch.arange(count, device=pixels.device).expand(len(pixels), -1)
        output = network(pixel_values=pixels.flip(1) if fed.blue_first else pixels, **extra, **order)
        return getattr(output, "pooler_output", None), output.last_hidden_state

    with torch.no_grad():
        pooled, tokens = read(network.eval(), torch.zeros(1, 3, size, size))
    # A square number of tokens leaves no room for a class token.
    averages = version > 1 and pooled is None and tokens.ndim == 3 and math.isqrt(len(tokens[0])) ** 2 == len(tokens[0])

    def run(network: Any, pixels: Tensor) -> tuple[Tensor, Tensor]:
        pooled, tokens = read(network, pixels)
        if pooled is not None:
            return pooled.flatten(1), tokens
        if tokens.ndim == 4:
            return tokens.flatten(2).mean(2), tokens
        return tokens.mean(1) if averages else tokens[:, 0], tokens

    return Backbone(network, run, size, fed.mean, fed.std, identity, revised=fed != stated or shuffles or averages)


def _from_timm(name: str | None, pretrained: bool, size: int | None, options: dict[str, Any]) -> Backbone:
    import timm

    def create(**extra: Any) -> Any:
        return timm.create_model(str(name), pretrained=pretrained, num_classes=0, **options, **extra)

    try:
        network = create(img_size=size) if size else create()
    except TypeError:  # Convolutional networks take any size, and no such argument.
        network = create()

    def run(network: Any, pixels: Tensor) -> tuple[Tensor, Tensor]:
        features = network.forward_features(pixels)
        channels_last = features.ndim == 4 and getattr(network, "output_fmt", None) == "NHWC"
        return network.forward_head(features, pre_logits=True), features.flatten(1, 2) if channels_last else features

    data = network.pretrained_cfg
    identity = f"{Path(name or '').name} {data.get('architecture')} {data.get('tag')}"
    return Backbone(network, run, size or data["input_size"][-1], data["mean"], data["std"], identity)


def _from_open_clip(name: str | None, pretrained: bool, size: int | None, options: dict[str, Any]) -> Backbone:
    import open_clip

    # open_clip only warns when it finds no weights.
    weights = {"load_weights": pretrained, "require_pretrained": pretrained, "pretrained_text": False}
    network = open_clip.create_model(str(name), force_image_size=size, **weights, **options).visual
    layout = {"output_fmt": "NLC"} if hasattr(network, "transformer") else {}  # Dropped patches leave no grid.

    def run(network: Any, pixels: Tensor) -> tuple[Tensor, Tensor]:
        output = network.forward_intermediates(pixels, indices=1, normalize_intermediates=True, **layout)
        pooled = output["image_features"]
        patches = output["image_intermediates"][0]
        patches = patches.flatten(2).transpose(1, 2) if patches.ndim == 4 else patches
        # The joint-space summary is narrower than the patches; zeros make them one tensor and lose nothing.
        width = max(pooled.shape[-1], patches.shape[-1])
        pooled, patches = (nn.functional.pad(part, (0, width - part.shape[-1])) for part in (pooled, patches))
        return pooled, patches

    data = network.preprocess_cfg
    usual_size = data["size"] if isinstance(data["size"], int) else data["size"][0]
    return Backbone(network, run, size or usual_size, data["mean"], data["std"], "open_clip")


def build_vision_tower(
    library: str,
    name: str | None,
    pretrained: bool,
    image_size: int | None,
    options: dict[str, Any],
    grid: int | None,
    feeding_version: int = FEEDING_VERSION,
    colors: bool = False,
) -> VisionTower:
    if name is None and library != "transformers":
        raise GroundingError(f"A {library} vision tower needs a name. Set model.vision.name.")
    builders: dict[str, Callable[..., Backbone]] = {
        "transformers": partial(_from_transformers, version=feeding_version),
        "timm": _from_timm,
        "open_clip": _from_open_clip,
    }
    with loading("vision tower", name or str(options.get("model_type"))):
        return VisionTower(builders[library](name, pretrained, image_size, options), pretrained, grid, colors)
