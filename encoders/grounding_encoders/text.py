"""Text towers: unmodified Hugging Face language models, causal, masked or encoder-decoder."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
import transformers
from torch import Tensor

from grounding_datasets.common.errors import GroundingError, UsageError
from grounding_encoders import peft_folders
from grounding_encoders.hub import build_config, load_config, load_pretrained, loading, quiet
from grounding_encoders.tokenization import end_token, start_token
from grounding_encoders.trials import agree, trial_logits, trial_tokens

DEFAULT_WINDOW = 2048
CAUSAL, MASKED, ENCODER_DECODER = "causal", "masked", "encoder-decoder"
AUTO_CLASSES = {CAUSAL: "AutoModelForCausalLM", MASKED: "AutoModelForMaskedLM"}
AUTO_CLASSES |= {ENCODER_DECODER: "AutoModelForSeq2SeqLM"}
# Config keys that say how far local or sparse attention reaches.
_REACH_KEYS = ("sliding_window", "window_size", "attention_window_size", "attention_chunk_size", "index_topk")
_LONGEST_MASKABLE: WeakKeyDictionary[Any, int] = WeakKeyDictionary()


def family_of(config: Any) -> str:
    if config.is_encoder_decoder:
        return ENCODER_DECODER
    fills_masks = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    return MASKED if fills_masks and not getattr(config, "is_decoder", False) else CAUSAL


def family_of_new(settings: dict[str, Any]) -> str:
    return family_of(build_config({key: settings[key] for key in ("model_type", "is_decoder") if key in settings}))


def load_language_model(name: str) -> Any:
    """Load an LM, the LM inside a vision-language model, or a PEFT adapter merged into either."""
    with loading("language model", name):
        return prepared(_load_whole(name), name)


def _load_whole(name: str) -> Any:
    with loading("language model", name):
        if peft_folders.base_of(name):
            return peft_folders.load_merged(name, _load_whole)
        config = load_config(name)
        return load_pretrained(_auto_class(config), name)


def refuse_run_as_tower(name: str) -> None:
    """A run's weights as a new run's text tower would silently lose the run's head and projections."""
    folder = Path(name).absolute()
    for run in (folder, folder.parent):
        if folder in (run, run / "model") and (run / "model" / "training.json").is_file():
            raise UsageError(
                f"'{name}' belongs to a run, whose head and projections would be dropped. To start from its LM alone, "
                "run `grounding export` on the run, and name the exported folder."
            )


def new_language_model(settings: dict[str, Any], tokenizer: Any, narrow_first_block: bool = False) -> Any:
    name = str(settings.get("model_type"))
    with loading("language model", name):
        settings = settings | _narrow_first_block(settings) if narrow_first_block else settings
        tokens = {"bos_token_id": start_token(tokenizer), "eos_token_id": end_token(tokenizer)}
        pad = None if family_of_new(settings) == CAUSAL else tokenizer.pad_token_id
        config = build_config(settings, vocab_size=len(tokenizer), pad_token_id=pad, **tokens)
        return prepared(_auto_class(config).from_config(config, dtype=torch.float32), name)


def _auto_class(config: Any) -> Any:
    if _sees_images(config):
        return transformers.AutoModelForImageTextToText
    return getattr(transformers, AUTO_CLASSES[family_of(config)])


def _sees_images(config: Any) -> bool:
    return "vision_config" in config.sub_configs and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def _inner_lm(vlm: Any) -> Any:
    """The causal LM inside a vision-language model. Where no plain LM gives its logits, the whole model reads text."""
    config = vlm.config.get_text_config()
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return vlm
    decoder, output = vlm.get_decoder(), vlm.get_output_embeddings()
    config.tie_word_embeddings = output.weight is vlm.get_input_embeddings().weight
    with torch.device("meta"):
        lm = transformers.AutoModelForCausalLM.from_config(config)
    if type(decoder) is not type(lm.base_model):
        return vlm
    setattr(lm, lm.base_model_prefix, decoder)
    lm.set_output_embeddings(output)
    return lm if agree(trial_logits(lm.eval()), trial_logits(vlm.eval())) else vlm


def _narrow_first_block(settings: dict[str, Any]) -> dict[str, Any]:
    """Settings under which the first block sees only the current and the previous token, wherever it is loaded."""
    config = build_config({"model_type": settings.get("model_type", "")})
    others = settings.get("num_layers", settings.get("num_hidden_layers", config.num_hidden_layers)) - 1
    if config.model_type == "gpt_neo":
        return {"attention_types": [[["local"], 1], [["global"], others]], "window_size": 2}
    if config.model_type in ("qwen2", "qwen3"):
        layers = ["sliding_attention"] + ["full_attention"] * others
        return {"layer_types": layers, "use_sliding_window": True, "sliding_window": 2}
    raise UsageError(
        f"A {config.model_type} model cannot store a narrow first block. Use gpt_neo, which is much like GPT-2, qwen2 "
        "or qwen3."
    )


def untie_embeddings(lm: Any) -> None:
    """Give the output layer its own weights, so that a word's input embedding can change alone."""
    output = lm.get_output_embeddings()
    if output.weight is lm.get_input_embeddings().weight:
        output.weight = torch.nn.Parameter(output.weight.detach().clone())
        lm.config.tie_word_embeddings = False
        lm.all_tied_weights_keys = lm.get_expanded_tied_weights_keys(all_submodels=True)


def prepared(lm: Any, name: str) -> Any:
    """Make a model ready to score or train, and refuse a causal one that reads ahead. Changes the model."""
    if _sees_images(lm.config):
        lm = _inner_lm(lm)
    # The same function as GPT-2's eight-operation GELU, in one kernel.
    for module in list(lm.modules()):
        if type(getattr(module, "act", None)).__name__ == "NewGELUActivation":
            module.act = torch.nn.GELU(approximate="tanh")
    lm.eval()
    # transformers loads some encoders as "causal" LMs that read ahead, and their scores would look superb.
    if family_of(lm.config) == CAUSAL:
        with torch.no_grad():
            logits = lm(input_ids=torch.tensor([[1, 2, 3], [1, 4, 5]], device=lm.device), use_cache=False).logits
        if (logits[0, 0] - logits[1, 0]).abs().max() > 1e-4 * logits.abs().max():
            raise GroundingError(
                f"'{name}' reads later tokens, so it is not a causal language model. Use one, like GPT-2."
            )
    longest_maskable(lm)  # Its trial must come before the model is sharded, compiled or given dropout.
    return lm


def context_window(lm: Any) -> int:
    config = lm.config.get_text_config()
    sizes = (getattr(config, key, None) for key in ("max_position_embeddings", "n_positions", "max_seq_len", "n_ctx"))
    return next((size for size in sizes if size and size > 0), DEFAULT_WINDOW) - first_position(lm)


def first_position(lm: Any) -> int:
    """RoBERTa and its kin count positions from just after their padding token's number."""
    table = getattr(getattr(lm.base_model, "embeddings", None), "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)
    return 0 if padding is None else padding + 1


def longest_maskable(lm: Any) -> int:
    """The longest text that is read exactly when it shares a row under a mask of ours; 0 if there is none."""
    if lm not in _LONGEST_MASKABLE:
        config = lm.config.get_text_config()
        # Our mask replaces local attention, and long-context rotary schemes switch on with a pass's longest sequence.
        limits = [context_window(lm), *(getattr(config, key, None) for key in _REACH_KEYS)]
        rotary = getattr(config, "rope_parameters", None) or {}
        if rotary.get("rope_type") == "longrope":
            limits.append(rotary.get("original_max_position_embeddings"))
        longest = min(limit for limit in limits if isinstance(limit, int) and limit > 0)
        _LONGEST_MASKABLE[lm] = longest if longest >= 4 and _obeys_mask(lm, min(6, longest // 2)) else 0
    return _LONGEST_MASKABLE[lm]


def _obeys_mask(lm: Any, length: int) -> bool:
    """Whether two texts, interleaved in one row, are read as each is alone. ALiBi and state-space models fail."""
    family = family_of(lm.config)
    if family == ENCODER_DECODER or lm.config._attn_implementation not in ("sdpa", "eager"):
        return False
    texts, columns = trial_tokens(lm, length), torch.arange(2 * length, device=lm.device)
    visible = columns % 2 == columns[:, None] % 2
    if family == CAUSAL:
        visible &= columns <= columns[:, None]
    row = {
        "input_ids": texts.T.reshape(1, -1),
        "position_ids": (columns // 2 + first_position(lm)).unsqueeze(0),
        "attention_mask": torch.where(visible, 0.0, torch.finfo(torch.float32).min)[None, None],
    }
    modes = {module: module.training for module in lm.modules()}
    try:
        with torch.no_grad(), torch.autocast(lm.device.type, enabled=False), quiet():
            alone = lm.eval()(input_ids=texts, use_cache=False).logits
            _, together = read_and_predict(lm, (0 * columns, columns), **row)
        return agree(together, alone.transpose(0, 1).flatten(0, 1))
    except Exception:  # A model that takes no such mask can fail in any way.
        return False
    finally:
        for module, training in modes.items():
            module.training = training


def longest_packable(lm: Any, row_length: int) -> int:
    """The longest text that sequence packing reads exactly, in rows of about this length; 0 if there is none."""
    if lm.config.model_type == "gpt_neo" and lm.config._attn_implementation == "eager":
        # It adds its own band to our mask, by columns. A row can be thrice as long as aimed at, and must fit its table.
        third = context_window(lm) // 3
        return third if row_length <= third else 0
    return longest_maskable(lm)


def routers_of(lm: Any) -> list[torch.nn.Module]:
    """A mixture of experts' routers. Each gives logits [tokens, experts], and the chosen experts' weights and ids."""
    return [module for module in lm.modules() if type(module).__name__.endswith("TopKRouter")]


def hidden_states(lm: Any, **inputs: Tensor) -> Tensor:
    """[rows, length, width]: what the output layer would read. No logits are computed."""
    nowhere = inputs["input_ids"].new_zeros(0)
    return read_and_predict(lm, (nowhere, nowhere), **inputs)[0]


def read_and_predict(lm: Any, where: tuple[Tensor, Tensor], **inputs: Tensor) -> tuple[Tensor, Tensor]:
    """The last hidden states [rows, length, width], and logits [places, vocabulary] at the (row, column) `where`.

    The model's own forward pass does the work, so its logit scaling or soft-capping applies. A hook only narrows what
    reaches the output layer, which is the dearest part of a small model.
    """
    seen = []

    def narrow(_: torch.nn.Module, arguments: tuple[Tensor, ...]) -> Tensor:
        seen.append(arguments[0])
        return arguments[0][where].unsqueeze(0)

    with lm.get_output_embeddings().register_forward_pre_hook(narrow):
        logits = lm(**inputs, use_cache=False).logits
    if not seen:
        raise GroundingError(f"{type(lm).__name__} never calls its output layer, so it cannot be a text tower.")
    return seen[0], logits.squeeze(0)


def logits_in_chunks(lm: Any, where: tuple[Tensor, Tensor], size: int, **inputs: Tensor) -> Iterator[Tensor]:
    """The logits at the (row, column) `where`, `size` places at a time, from one pass over the inputs."""
    chunks = zip(where[0].split(size), where[1].split(size), strict=True)
    states, logits = read_and_predict(lm, next(chunks), **inputs)
    yield logits
    for places in chunks:
        # A pass over one token, whose output layer is handed these states, applies the model's own scaling to them.
        chosen = states[places].unsqueeze(0)
        with lm.get_output_embeddings().register_forward_pre_hook(lambda *_, chosen=chosen: chosen):
            logits = lm(input_ids=inputs["input_ids"][:1, :1], use_cache=False).logits
        yield logits.squeeze(0)
