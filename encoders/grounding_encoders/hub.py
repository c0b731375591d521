"""Loading models by folder or hub id: safely, and with errors that a user can act on."""

import hashlib
import importlib.util
import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import transformers
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError

from grounding_datasets.common.errors import GroundingError, UsageError, reason, suggestion


@contextmanager
def quiet() -> Iterator[None]:
    """Silence the model libraries' warnings and progress bars, and then restore the caller's settings."""
    with ExitStack() as stack:
        transformers.logging.get_verbosity()  # which sets up its logger, if nothing has yet
        for logger in map(logging.getLogger, ("transformers", "open_clip")):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        hook = transformers.logging.set_tqdm_hook(lambda bar, args, options: bar(*args, **options | {"disable": True}))
        stack.callback(transformers.logging.set_tqdm_hook, hook)
        yield


@contextmanager
def _no_hub_services() -> Iterator[None]:
    """Keep transformers from fetching kernels, which are remote code, and from asking the hub to convert weights."""
    with ExitStack() as stack:
        stack.callback(_restore_environment, dict(os.environ))
        os.environ.update(USE_HUB_KERNELS="0", DISABLE_SAFETENSORS_CONVERSION="1")
        # The variable does not stop GPT-Neo's module from fetching one as it is imported, nor a config that names one.
        if importlib.util.find_spec("kernels"):
            refusal = ImportError("it asks for a kernel from the hub, which is remote code")
            stack.enter_context(
                patch("transformers.integrations.hub_kernels.get_kernel_hub", side_effect=refusal, create=True)
            )
            stack.enter_context(patch("kernels.get_kernel", side_effect=refusal))
        yield


def _restore_environment(before: dict[str, str]) -> None:
    for name in os.environ.keys() - before.keys():
        del os.environ[name]
    os.environ.update(before)


@contextmanager
def loading(what: str, name: str) -> Iterator[None]:
    """Wrap the loading or building of a model: quiet, with no remote code, and with errors that name a remedy."""
    try:
        with quiet(), _no_hub_services():
            yield
    except GroundingError:
        raise
    except Exception as error:  # Five libraries, each with errors of its own.
        if "safetensors" in str(error):
            advice = "Only safetensors weights are read, because other formats can run code."
        elif Path(name).is_dir():
            advice = "Check that the folder holds a whole model, with safetensors weights."
        elif isinstance(error, OSError):
            advice = "Check the name and the connection, or give the path of a local folder."
        else:
            advice = f"Check that it is a {what}, and that the installed libraries know its architecture."
        raise GroundingError(f"Cannot load the {what} '{name}': {reason(error)}. {advice}") from error


def find_file(name: str, filename: str) -> Path | None:
    """The local path of one file of a model folder or hub model, or None if it has no such file."""
    if Path(name).is_dir():
        path = Path(name) / filename
        return path if path.is_file() else None
    try:
        return Path(hf_hub_download(name, filename))
    except EntryNotFoundError:
        return None
    except ValueError as error:  # not even of the form of a hub id
        raise FileNotFoundError("there is no such folder") from error


def load_config(name: str, **overrides: Any) -> Any:
    return transformers.AutoConfig.from_pretrained(name, trust_remote_code=False, **overrides)


def load_pretrained(auto_class: Any, name: str, optional: tuple[str, ...] = ()) -> Any:
    """Load weights in fp32, from safetensors. Missing weights would be silently random, so they raise."""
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


def weights_digest(model: torch.nn.Module | dict[str, torch.Tensor]) -> str:
    """A hash of the weights: equal for equal weights, wherever they came from."""
    total = hashlib.sha256()
    for tensor in (model if isinstance(model, dict) else model.state_dict()).values():
        total.update(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return total.hexdigest()[:20]
