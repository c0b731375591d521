"""Loading models by folder or hub id: safely, and with errors that a user can act on."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers

from grounding_datasets.common.errors import GroundingError, UsageError, reason, suggestion

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


@contextmanager
def loading(what: str, name: str) -> Iterator[None]:
    try:
        yield
    except GroundingError:
        raise
    except Exception as error:  # Four libraries, each with errors of its own.
        advice = (
            "Check that the folder holds a whole model, with safetensors weights."
            if Path(name).is_dir()
            else "Check the name and the connection, or give the path of a local folder."
        )
        raise GroundingError(f"Cannot load the {what} '{name}': {reason(error)}. {advice}") from error


def load_pretrained(auto_class: Any, name: str, optional: tuple[str, ...] = ()) -> Any:
    """In fp32, from safetensors, running no remote code. Missing weights would be silently random, so they raise."""
    model, info = auto_class.from_pretrained(
        name, dtype=torch.float32, use_safetensors=True, trust_remote_code=False, output_loading_info=True
    )
    if missing := sorted(key for key in info["missing_keys"] if not key.startswith(optional)):
        raise GroundingError(
            f"'{name}' lacks {len(missing)} weights that {type(model).__name__} needs, such as {missing[0]}. "
            "Use a checkpoint of that kind of model."
        )
    return model


def build_config(settings: dict[str, Any], **fixed: Any) -> Any:
    """A transformers config from its `model_type` and sizes. transformers itself ignores a misspelled key."""
    settings = dict(settings)
    model_type = settings.pop("model_type", "")
    if model_type not in transformers.CONFIG_MAPPING:
        hint = suggestion(model_type, transformers.CONFIG_MAPPING) if model_type else "Name one, such as gpt2."
        raise UsageError(f"'{model_type}' is not a model_type that transformers knows. {hint}")
    default = transformers.AutoConfig.for_model(model_type)
    known = [*default.to_dict(), *default.attribute_map, "tie_word_embeddings"]
    for key in settings:
        if key not in known:
            raise UsageError(f"A {model_type} config has no key '{key}'. {suggestion(key, known)}")
    return transformers.AutoConfig.for_model(model_type, **settings | fixed)


def weights_digest(model: torch.nn.Module) -> str:
    """Equal for equal weights, wherever they came from."""
    total = hashlib.sha256()
    for tensor in model.state_dict().values():
        total.update(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy())
    return total.hexdigest()[:20]
