"""Small inputs that several test files build."""

import io
import json
import os
import tarfile
from pathlib import Path

from PIL import Image

SHARED_DATA = Path(os.environ.get("GROUNDING_DATA") or Path(__file__).parents[2] / "shared" / "data").absolute()
SMALL_WORLD = {
    "device": "cpu",
    "world.nouns": 48,
    "world.images_per_noun": 8,
    "train.batch_size": 32,
    "train.threads": None,
    "train.steps": 7,
}
ONE_TASK = SMALL_WORLD | {"eval.tasks": ["world_color"]}
DROPOUT = {f"model.text.config.{name}_pdrop": 0.1 for name in ("embd", "attn", "resid")}
DROPOUT["model.vision.options.hidden_dropout_prob"] = 0.1
COLOR = {"words": ["red", "green", "blue", "yellow"], "frames": ["some {noun} is", "every {noun} is"]}
SAY = {"properties": {"color": COLOR}, "steps": 4, "batch_size": 48, "embedding_lr": 0.03, "lr": 0}
# Architectures that must pass the trial by which texts share rows and prefixes.
MASKABLE_ARCHITECTURES = frozenset(
    "cohere gemma gemma2 gemma3_text gpt2 gpt_neox gptj granite llama mistral mixtral olmo olmo2 olmoe opt phi phi3 "  # noqa: SIM905
    "qwen2 qwen3 qwen3_moe smollm3 stablelm starcoder2".split()
)


def stored(run):
    """The bytes of the text tower or its changes, of the other weights, and of the scores."""
    return [path.read_bytes() for path in [*sorted(run.glob("model/*.safetensors")), run / "scores.jsonl"]]


def as_options(overrides):
    return [part for key, value in overrides.items() for part in ("--set", f"{key}={json.dumps(value)}")]


def picture(number=0, size=(16, 16), format="JPEG"):
    """Each number has a color of its own."""
    return encoded(
        Image.new("RGB", size, (number * 37 % 256, number // 256 * 40 + number * 11 % 40, number * 101 % 256)), format
    )


def encoded(image, format, **options):
    data = io.BytesIO()
    image.save(data, format, **options)
    return data.getvalue()


def write_tar(path, members):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w") as tar:
        for name, data in members:
            data = data.encode() if isinstance(data, str) else data
            info = tarfile.TarInfo(name)
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))
    return path


def pairs(numbers):
    return [
        member for n in numbers for member in ((f"{n}.png", picture(n, format="PNG")), (f"{n}.txt", f"caption {n}"))
    ]


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def find(rows, **wanted):
    (row,) = (row for row in rows if wanted.items() <= row.items())
    return row


def tiny_model(folder, model_type="gpt2", adds_start=True, **sizes):
    """A saved random LM whose weights are large enough for any mistake in attention or position to show."""
    import torch
    import transformers
    from tokenizers import processors

    from grounding_encoders.hub import loading
    from grounding_encoders.text import AUTO_CLASSES, CAUSAL, family_of
    from grounding_encoders.tokenization import load_tokenizer, train_tokenizer

    sentences = ["Question: how do you open the jar?", "Answer: turn the lid of the café", "the apple is red or green"]
    default = transformers.AutoConfig.for_model(model_type)
    family = family_of(default)
    train_tokenizer(sentences, 300, folder, masked=family != CAUSAL)
    tokenizer = load_tokenizer(str(folder))
    if not adds_start:
        tokenizer.backend_tokenizer.post_processor = processors.ByteLevel()
        tokenizer.save_pretrained(folder)
    small = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    small |= {"intermediate_size": 48, "head_dim": 8, "max_position_embeddings": 512, "initializer_range": 0.2}
    known = {*default.to_dict(), *default.attribute_map}
    tokens = {
        "vocab_size": len(tokenizer),
        "bos_token_id": 0,
        "eos_token_id": 1,
        "pad_token_id": tokenizer.pad_token_id,
    }
    config = transformers.AutoConfig.for_model(
        model_type, **{k: v for k, v in small.items() if k in known} | sizes | tokens
    )
    torch.manual_seed(0)
    with loading("language model", model_type):
        getattr(transformers, AUTO_CLASSES[family]).from_config(config).save_pretrained(folder)
    return folder


def tiny_vision_tower(folder, seed=0, width=16):
    import torch
    import transformers

    torch.manual_seed(seed)
    config = transformers.Dinov2Config(hidden_size=width, num_hidden_layers=1, num_attention_heads=2, image_size=28)
    transformers.Dinov2Model(config).save_pretrained(folder)
    transformers.BitImageProcessor(crop_size=28).save_pretrained(folder)
    return folder
