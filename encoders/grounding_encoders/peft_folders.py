"""PEFT adapter folders, such as a LoRA, merged into their base model."""

import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from grounding_datasets.common.errors import GroundingError
from grounding_encoders.hub import find_file
from grounding_encoders.trials import agree, trial_logits

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


def base_of(name: str) -> str | None:
    """The base model that an adapter names, or None if `name` is no adapter."""
    path = find_file(name, ADAPTER_CONFIG)
    return None if path is None else str(json.loads(path.read_bytes()).get("base_model_name_or_path"))


def load_merged(name: str, load_base: Callable[[str], Any]) -> Any:
    """The base model with the adapter merged in. Base weights in the adapter's folder win over those that it names."""
    import peft

    weights = find_file(name, ADAPTER_WEIGHTS)
    if weights is None:
        raise GroundingError(f"The adapter '{name}' has no {ADAPTER_WEIGHTS}. Save it as safetensors.")
    if any(Path(name).glob("model*.safetensors")):
        # In its own folder, transformers would apply the adapter unchecked.
        with tempfile.TemporaryDirectory() as bare:
            for path in Path(name).iterdir():
                if path.name != ADAPTER_CONFIG:
                    (Path(bare) / path.name).symlink_to(path.absolute())
            base = load_base(bare)
    else:
        base = load_base(str(base_of(name)))
    with torch.random.fork_rng(devices=[]):
        adapted = peft.PeftModel(base, peft.PeftConfig.from_pretrained(str(weights.parent)))
    loaded = adapted.load_adapter(str(weights.parent), "default", torch_device="cpu")
    # PEFT only warns of these, and would leave the base model as it is.
    if misfits := [*loaded.missing_keys, *loaded.unexpected_keys]:
        raise GroundingError(
            f"The adapter '{name}' does not fit its base model at {misfits[0]}. Check {ADAPTER_CONFIG}."
        )
    return merged(adapted, name)


def merged(adapted: Any, name: str) -> Any:
    """The plain transformers model that computes what a PeftModel does. It takes over the PeftModel's weights."""
    if not adapted.active_peft_config.is_prompt_learning:
        expected = trial_logits(adapted.eval())
        lm = adapted.merge_and_unload()
        if agree(trial_logits(lm.eval()), expected):
            return lm.requires_grad_(True)
    raise GroundingError(
        f"The adapter '{name}' cannot be merged into its base model's weights. Use one that can, such as a LoRA that "
        "leaves tied embeddings alone."
    )
