"""Writing captions: transformers' own generation and key-value cache, with the caption head before the output layer."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from grounding.model.joint import JointModel
from grounding_datasets.common.errors import UsageError
from grounding_datasets.sampling import stream_seed
from grounding_encoders.hardware import forked_generators, seed_generators
from grounding_encoders.head import ImageIndex
from grounding_encoders.text import context_window
from grounding_encoders.tokenization import start_token

MOST_BEAMS = 64
IMAGES_AT_ONCE = {"cpu": 8, "mps": 64, "cuda": 256}


@dataclass(frozen=True)
class Decoding:
    beams: int = 1
    temperature: float = 0.0
    top_p: float = 1.0
    max_tokens: int | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        if not 1 <= self.beams <= MOST_BEAMS or (self.max_tokens is not None and self.max_tokens < 1):
            raise UsageError(f"Use 1 to {MOST_BEAMS} beams, and allow at least one token.")
        if not (0 <= self.temperature < math.inf and 0 < self.top_p <= 1):
            raise UsageError("The temperature must be at least 0, and top-p above 0 and at most 1.")
        if self.top_p < 1 and not self.temperature:
            raise UsageError("Top-p applies to sampling. Give a temperature too.")
        if self.temperature and self.beams > 1:
            raise UsageError("Give either beams or a temperature.")


@torch.inference_mode()
def write_captions(
    model: JointModel, tokenizer: Any, pixels: Tensor, decoding: Decoding, trained_length: int, batch_number: int
) -> list[str]:
    lm, end = model.text, tokenizer.eos_token_id
    image_tokens = torch.cat([model.encode_image(part) for part in pixels.split(IMAGES_AT_ONCE[lm.device.type])])
    kv_cache = model.bridge.head.keys_and_values(image_tokens)  # An image's beams and steps all share them.
    index = ImageIndex(torch.arange(len(pixels) * decoding.beams, device=lm.device), decoding.beams)

    def attend(_: torch.nn.Module, arguments: tuple[Tensor, ...]) -> Tensor:
        return model.caption_states(arguments[0][:, -1], image_tokens, index, kv_cache).unsqueeze(1)

    sampling = {"do_sample": True, "temperature": decoding.temperature, "top_p": decoding.top_p, "top_k": 0}
    lm.generation_config = GenerationConfig(  # in place of whatever the pretrained tower came with
        num_beams=decoding.beams,
        min_new_tokens=1,
        max_new_tokens=min(decoding.max_tokens or trained_length - 1, context_window(lm) - 1),
        eos_token_id=end,
        pad_token_id=end,
        use_cache=True,
        **sampling if decoding.temperature else {},
    )
    start = torch.full((len(pixels), 1), start_token(tokenizer), device=lm.device)
    with lm.get_output_embeddings().register_forward_pre_hook(attend), forked_generators(lm.device):
        seed_generators(stream_seed(decoding.seed, "captions", batch_number), lm.device)
        written = lm.generate(start, attention_mask=torch.ones_like(start))
    return [caption.strip() for caption in tokenizer.batch_decode(written, skip_special_tokens=True)]
