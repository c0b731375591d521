"""Text towers: unmodified Hugging Face language models, causal, masked or encoder-decoder."""

from typing import Any

import torch
import transformers
from torch import Tensor

from grounding_datasets.common.errors import GroundingError, UsageError
from grounding_encoders.hub import build_config, load_pretrained, loading
from grounding_encoders.tokenization import end_token, start_token

DEFAULT_WINDOW = 2048
CAUSAL, MASKED, ENCODER_DECODER = "causal", "masked", "encoder-decoder"
AUTO_CLASSES = {CAUSAL: "AutoModelForCausalLM", MASKED: "AutoModelForMaskedLM"}
AUTO_CLASSES |= {ENCODER_DECODER: "AutoModelForSeq2SeqLM"}
# Architectures that take positions from `position_ids` and attention from the mask alone, so that texts can share a
# row. The tests hold each to the plain path, which all others take, such as ALiBi and state-space models.
MASKABLE_ARCHITECTURES = frozenset(
    "cohere gemma gemma2 gemma3_text gpt2 gpt_neox gptj granite llama mistral mixtral olmo olmo2 olmoe opt phi phi3 "  # noqa: SIM905
    "qwen2 qwen3 qwen3_moe smollm3 stablelm starcoder2".split()
)
MASKABLE_ENCODERS = frozenset(["bert", "distilbert", "roberta", "xlm-roberta"])


def family_of(config: Any) -> str:
    if config.is_encoder_decoder:
        return ENCODER_DECODER
    fills_masks = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    return MASKED if fills_masks and not getattr(config, "is_decoder", False) else CAUSAL


def family_of_new(settings: dict[str, Any]) -> str:
    return family_of(build_config({key: settings[key] for key in ("model_type", "is_decoder") if key in settings}))


def load_language_model(name: str) -> Any:
    with loading("language model", name):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        return _prepared(load_pretrained(_auto_class(config), name), name)


def new_language_model(settings: dict[str, Any], tokenizer: Any, narrow_first_block: bool = False) -> Any:
    name = str(settings.get("model_type"))
    with loading("language model", name):
        settings = settings | _narrow_first_block(settings) if narrow_first_block else settings
        tokens = {"bos_token_id": start_token(tokenizer), "eos_token_id": end_token(tokenizer)}
        pad = None if family_of_new(settings) == CAUSAL else tokenizer.pad_token_id
        config = build_config(settings, vocab_size=len(tokenizer), pad_token_id=pad, **tokens)
        return _prepared(_auto_class(config).from_config(config, dtype=torch.float32), name)


def _auto_class(config: Any) -> Any:
    return getattr(transformers, AUTO_CLASSES[family_of(config)])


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
    """So that a word's meaning as input can change, and not its chance as output."""
    output = lm.get_output_embeddings()
    if output.weight is lm.get_input_embeddings().weight:
        output.weight = torch.nn.Parameter(output.weight.detach().clone())
        lm.config.tie_word_embeddings = False
        lm.all_tied_weights_keys = lm.get_expanded_tied_weights_keys(all_submodels=True)


def _prepared(lm: Any, name: str) -> Any:
    # The same function as GPT-2's eight-operation GELU, in one kernel.
    for module in list(lm.modules()):
        if type(getattr(module, "act", None)).__name__ == "NewGELUActivation":
            module.act = torch.nn.GELU(approximate="tanh")
    if family_of(lm.config) != CAUSAL:
        return lm.eval()
    # transformers loads some encoders as "causal" LMs that read ahead, and their scores would look superb.
    with torch.no_grad():
        logits = lm.eval()(input_ids=torch.tensor([[1, 2, 3], [1, 4, 5]]), use_cache=False).logits
    if (logits[0, 0] - logits[1, 0]).abs().max() > 1e-4 * logits.abs().max():
        raise GroundingError(f"'{name}' reads later tokens, so it is not a causal language model. Use one, like GPT-2.")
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
    config = lm.config
    known = MASKABLE_ENCODERS if family_of(config) == MASKED else MASKABLE_ARCHITECTURES
    if config.model_type not in known or config._attn_implementation not in ("sdpa", "eager"):
        return 0
    # Our mask replaces a sliding window, and long-context rotary schemes switch on with the longest sequence in a pass.
    rotary = getattr(config, "rope_parameters", None) or {}
    switch = rotary.get("original_max_position_embeddings") if rotary.get("rope_type") == "longrope" else None
    return min(filter(None, [context_window(lm), getattr(config, "sliding_window", None), switch]))


def longest_packable(lm: Any, row_length: int) -> int:
    """The same for texts that lie end to end, in rows of about this length."""
    if lm.config.model_type == "gpt_neo" and lm.config._attn_implementation == "eager":
        # It adds its own band to our mask, by columns. A row can be thrice as long as aimed at, and must fit its table.
        third = context_window(lm) // 3
        return third if row_length <= third else 0
    return longest_maskable(lm)


def routers_of(lm: Any) -> list[torch.nn.Module]:
    """Of a mixture of experts. Each gives logits [tokens, experts], and the weights and numbers of those it chose."""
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
