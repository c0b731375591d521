"""Models that put images and texts in one space, behind one interface, each with its own preprocessing."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from grounding_datasets import images
from grounding_datasets.common.errors import GroundingError
from grounding_datasets.common.progress import chunks
from grounding_encoders.hub import load_config, load_pretrained, loading
from grounding_encoders.tokenization import require_vocabulary

HUB_PREFIX = "hf-hub:"
JOINT_MODEL_TYPES = ("clip", "siglip")  # of transformers
_OPEN_CLIP_CONFIG, _OPEN_CLIP_WEIGHTS = "open_clip_config.json", "open_clip_model.safetensors"
_SMALL_FILES = ["*.json", "*.txt", "*.model"]
_TEXTS_AT_ONCE = {"cpu": 32, "mps": 128, "cuda": 512}


@dataclass
class Embedder:
    """A model that embeds images and texts. Embeddings need not have unit length."""

    network: nn.Module
    preprocess: Callable[[images.Encoded], Tensor]  # one image; called from several threads
    embed_images: Callable[[Tensor], Tensor]
    embed_texts: Callable[[list[str]], Tensor]
    logit_scale: float
    tokenizer: Any = None  # the library's own


def is_open_clip(name: str) -> bool:
    return name.startswith(HUB_PREFIX) or (Path(name) / _OPEN_CLIP_CONFIG).is_file()


def open_clip_folder(name: str) -> str:
    """The model's local folder. A hub model is fetched without its pickled weights."""
    from huggingface_hub import snapshot_download

    if not name.startswith(HUB_PREFIX):
        return name
    return snapshot_download(name.removeprefix(HUB_PREFIX), allow_patterns=[_OPEN_CLIP_WEIGHTS, *_SMALL_FILES])


def open_clip_embedder(name: str) -> Embedder:
    with loading("open_clip model", name):
        import open_clip
        from open_clip.transform import PreprocessCfg, image_transform_v2

        folder = open_clip_folder(name)
        # Left to itself, open_clip would unpickle other files, or only warn that it found none.
        source, weights = f"local-dir:{folder}", f"{folder}/{_OPEN_CLIP_WEIGHTS}"
        network = open_clip.create_model(source, load_weights=False, pretrained_text=False, force_custom_text=True)
        open_clip.load_checkpoint(network.eval(), weights, strict=True)
        settings = PreprocessCfg(**network.visual.preprocess_cfg)
        transform, tokenizer = image_transform_v2(settings, is_train=False), open_clip.get_tokenizer(source)
    if hasattr(tokenizer, "tokenizer"):
        require_vocabulary(tokenizer.tokenizer, name)
    size = settings.size if isinstance(settings.size, int) else max(settings.size)
    return Embedder(
        network,
        lambda image: transform(_decoded(image, size)),
        network.encode_image,
        _without_padding(network, tokenizer, network.encode_text),
        network.logit_scale.exp().item(),
        tokenizer,
    )


def transformers_embedder(name: str) -> Embedder:
    from transformers import AutoImageProcessor, AutoModel, AutoTokenizer

    with loading("image-text model", name):
        config = load_config(name)
        if config.model_type not in JOINT_MODEL_TYPES:
            raise GroundingError(
                f"'{name}' is a {config.model_type} model. Name a run, a CLIP or SigLIP model of transformers, or an "
                f"open_clip model (a folder, or {HUB_PREFIX} and its id)."
            )
        network = load_pretrained(AutoModel, name).eval()
        processor = AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    require_vocabulary(tokenizer, name)

    def preprocess(image: images.Encoded) -> Tensor:
        return processor(_decoded(image, config.vision_config.image_size), return_tensors="pt")["pixel_values"][0]

    def tokenize(texts: list[str]) -> Tensor:
        # Both were trained on lower case, which SigLIP 2's tokenizer does not see to.
        texts = [text.lower() for text in texts]
        # SigLIP was trained on texts padded to the full length and with no mask, and is much worse otherwise.
        length = {"padding": "max_length", "truncation": True, "max_length": config.text_config.max_position_embeddings}
        return tokenizer(texts, **length, split_special_tokens=True, return_tensors="pt")["input_ids"]

    return Embedder(
        network,
        preprocess,
        lambda pixels: network.get_image_features(pixel_values=pixels).pooler_output,
        _without_padding(network, tokenize, lambda tokens: network.get_text_features(input_ids=tokens).pooler_output),
        network.logit_scale.exp().item(),
        tokenizer,
    )


def _decoded(image: images.Encoded, size: int) -> Any:
    """A large JPEG is decoded at a reduced scale that still leaves the model's own resizing work to do."""
    return images.decode(image, at_least=2 * size)


def _without_padding(
    network: nn.Module, tokenize: Callable[[list[str]], Tensor], encode: Callable[[Tensor], Tensor]
) -> Callable[[list[str]], Tensor]:
    """Embed texts without their padding, which is most of a CLIP text, if a trial shows that it is not read."""
    trial = tokenize(["a photo"])
    padding = trial[0, -1]

    def needed(tokens: Tensor) -> Tensor:
        """Each text's length and one more, because the end token may be the same as the padding."""
        return (torch.arange(tokens.shape[1]) * (tokens != padding)).amax(1) + 2

    try:
        with torch.no_grad():
            can_cut = torch.allclose(encode(trial[:, : int(needed(trial))]), encode(trial), rtol=1e-3, atol=1e-4)
    except RuntimeError:  # The model has one fixed length.
        can_cut = False

    def embed(texts: list[str]) -> Tensor:
        tokens, device = tokenize(texts), next(network.parameters()).device
        lengths = needed(tokens) if can_cut else torch.full([len(texts)], tokens.shape[1])
        order = lengths.argsort(stable=True)
        groups = chunks(order.tolist(), _TEXTS_AT_ONCE[device.type])
        parts = [encode(tokens[rows, : lengths[rows[-1]]].to(device)).cpu() for rows in groups]
        return torch.cat(parts)[order.argsort()]

    return embed
