"""Models that embed texts and predict no tokens: the text towers of CLIP and SigLIP, and sentence encoders."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutput

from grounding_datasets.common.errors import GroundingError
from grounding_datasets.common.progress import chunks
from grounding_encoders import embedders
from grounding_encoders.hub import find_file, load_config, load_pretrained, loading
from grounding_encoders.layers import blocks_of, results_of, states_in
from grounding_encoders.text import context_window
from grounding_encoders.tokenization import load_tokenizer

SENTENCE_LOGIT_SCALE = 20.0  # that of sentence-transformers' contrastive loss
_SENTENCES_AT_ONCE = 64
# (states [texts, length, width], real [texts, length, 1]) -> [texts, width], by old and new name
_POOLINGS: dict[tuple[str, str], Callable[[Tensor, Tensor], Tensor]] = {
    ("cls", "cls_token"): lambda states, real: states[:, 0],
    ("mean", "mean_tokens"): lambda states, real: (states * real).sum(1) / real.sum(1),
    ("max", "max_tokens"): lambda states, real: states.masked_fill(real == 0, -torch.inf).amax(1),
    ("lasttoken", "lasttoken"): lambda states, real: states[range(len(states)), real.sum((1, 2)) - 1],
}


@dataclass
class TextEncoder:
    lm: Any  # takes `input_ids`, and gives `hidden_states`
    tokenizer: Any  # one of transformers
    embed: Callable[[list[str]], Tensor]  # [texts, width]
    logit_scale: float
    window: int
    lowercases: bool = True  # whether `embed` reads texts in lower case


class JointTextTower(nn.Module):
    """The text tower of an image-text model, called as a transformers model is, for its blocks' states."""

    def __init__(self, tower: Any, window: int, padding: int | None) -> None:
        """With `padding`, the tower reads in both directions, and was trained on texts padded to `window` with it."""
        super().__init__()
        self.tower, self.window, self.padding = tower, window, padding
        self.config = transformers.PreTrainedConfig(max_position_embeddings=window)

    @property
    def base_model(self) -> nn.Module:
        return self

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def dtype(self) -> torch.dtype:
        return next(self.parameters()).dtype

    def forward(self, input_ids: Tensor, attention_mask: Tensor | None = None, **_: Any) -> BaseModelOutput:
        length = input_ids.shape[1]
        if self.padding is not None:
            if attention_mask is not None:
                input_ids = input_ids.masked_fill(attention_mask == 0, self.padding)
            input_ids = nn.functional.pad(input_ids, (0, self.window - length), value=self.padding)
        blocks, embedded = blocks_of(self.tower), []
        with (
            blocks[0].register_forward_pre_hook(lambda _, args: embedded.append(args[0])),
            results_of(blocks) as results,
        ):
            self.tower(input_ids)
        states: Any = tuple(states_in(result)[:, :length] for result in embedded + results)
        return BaseModelOutput(last_hidden_state=states[-1], hidden_states=states)


def load_text_encoder(name: str) -> TextEncoder | None:
    """None if `name` is another kind of model."""
    if embedders.is_open_clip(name):
        return _open_clip_tower(name)
    with loading("model", name):
        if not find_file(name, "config.json"):
            return None
        if load_config(name).model_type in embedders.JOINT_MODEL_TYPES:
            return _transformers_tower(name)
        return _sentence_encoder(name) if find_file(name, "modules.json") else None


def _transformers_tower(name: str) -> TextEncoder:
    embedder = embedders.transformers_embedder(name)
    network: Any = embedder.network
    window = network.config.text_config.max_position_embeddings
    padding = embedder.tokenizer.pad_token_id if network.config.model_type == "siglip" else None
    lm = JointTextTower(network.text_model, window, padding)
    if network.config.model_type == "clip":
        lm.projection = network.text_projection  # so that it moves with the tower, and counts among its weights
    del network.vision_model
    return TextEncoder(lm, embedder.tokenizer, embedder.embed_texts, embedder.logit_scale, window)


def _open_clip_tower(name: str) -> TextEncoder:
    from open_clip.tokenizer import SimpleTokenizer

    embedder = embedders.open_clip_embedder(name)
    network: Any = embedder.network
    window = embedder.tokenizer.context_length
    if isinstance(embedder.tokenizer, SimpleTokenizer):
        ends = {"bos_token": "<start_of_text>", "eos_token": "<end_of_text>"}
        ends |= {"unk_token": ends["eos_token"], "pad_token": ends["eos_token"]}
        merges = list(embedder.tokenizer.bpe_ranks)
        tokenizer = transformers.CLIPTokenizer(vocab=embedder.tokenizer.encoder, merges=merges, **ends)
    else:
        tokenizer = embedder.tokenizer.tokenizer
    lm = JointTextTower(network.text, window, padding=int(embedder.tokenizer(["a"])[0, -1]))
    del network.visual
    return TextEncoder(lm, tokenizer, embedder.embed_texts, embedder.logit_scale, window)


def _sentence_encoder(name: str) -> TextEncoder:
    """A folder of sentence-transformers: a transformer, then its pooling."""

    def read(filename: str) -> Any:
        path = find_file(name, filename)
        return json.loads(path.read_bytes()) if path else {}

    folders = {module["type"].rpartition(".")[2]: module["path"] for module in read("modules.json")}
    pooling = read(f"{folders.get('Pooling')}/config.json")
    modes = {
        key.removeprefix("pooling_mode_") for key, value in pooling.items() if key.startswith("pooling_mode_") and value
    }
    modes = modes or {str(pooling.get("pooling_mode"))}
    pool = next((pool for names, pool in _POOLINGS.items() if modes <= set(names)), None)
    if pool is None or folders.keys() - {"Transformer", "Pooling", "Normalize"}:
        raise GroundingError(
            f"The sentence encoder '{name}' is made of {', '.join(folders)}. Use one that is a transformer with mean, "
            "max, first-token or last-token pooling alone."
        )
    encoder_only = load_config(name).is_encoder_decoder  # Sentence-T5 keeps no decoder.
    auto_class = transformers.AutoModelForTextEncoding if encoder_only else transformers.AutoModel
    lm, tokenizer = load_pretrained(auto_class, name, optional=("pooler.",)).eval(), load_tokenizer(name)
    if getattr(lm, "pooler", None) is not None:
        lm.pooler = None  # It is not used, and where the checkpoint has none it would make the digest random.
    settings = read("sentence_bert_config.json")
    window = min(context_window(lm), settings.get("max_seq_length") or tokenizer.model_max_length)

    def embed(texts: list[str]) -> Tensor:
        parts = []
        for part in chunks(texts, _SENTENCES_AT_ONCE):
            cased = [text.lower() for text in part] if settings.get("do_lower_case") else part
            options = {"padding": True, "padding_side": "right", "truncation": True, "max_length": window}
            inputs = tokenizer(cased, **options, return_token_type_ids=False, return_tensors="pt").to(lm.device)
            parts.append(pool(lm(**inputs).last_hidden_state, inputs["attention_mask"].unsqueeze(-1)).cpu())
        return torch.cat(parts)

    return TextEncoder(lm, tokenizer, embed, SENTENCE_LOGIT_SCALE, window, bool(settings.get("do_lower_case")))
