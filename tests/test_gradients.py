"""However a step is split or sped up, its gradients stay the same."""

import json
import random

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import grounding
from grounding.data.preparation import prepare
from grounding.distributed import Distributed
from grounding.model.building import build_model
from grounding.training.checkpoints import collected
from grounding.training.loop import Trainer
from grounding.training.metrics import FlopCounter
from grounding_encoders.hardware import choose_device, training_dtype
from grounding_encoders.tokenization import load_tokenizer
from helpers import DROPOUT, ONE_TASK, picture, write_tar

SIGLIP = {"losses": {"contrastive": 0, "siglip": 0.5, "caption": 2}}
WORDS = {
    "model.word_projection.hidden": 16,
    "train.read_every": 1,
    "model.image_projection": {"patches": True, "hidden": 8},
}
ALONE = Distributed()


def uneven_data(folder):
    """Captions of unequal length and number, a repeated image, a repeated caption, and one passage a step."""
    rng, members = random.Random(0), []
    for number in range(8):
        captions = [" ".join(rng.choices("abcdefg", k=rng.randint(1, 20))) for _ in range(1 + number % 3)]
        record = json.dumps({"captions": ["the same"] if number in (2, 5) else captions})
        members += [(f"{number}.png", picture(number % 7, format="PNG")), (f"{number}.json", record)]
    (folder / "corpus.txt").write_text("a b c d e f g\n" * 20)
    data = {"train": str(write_tar(folder / "uneven.tar", members))}
    data |= {"validation": data["train"], "text": {"path": str(folder / "corpus.txt"), "passages": 1, "length": 9}}
    return ONE_TASK | {"data": data, "train.batch_size": 8, "train.captions_per_image": 2}


def trainer_for(overrides, ranks=ALONE):
    config = grounding.load_config(overrides=overrides).for_run("grounded", 0)
    prepared = prepare(config)
    tokenizer = load_tokenizer(prepared.tokenizer)
    model = build_model(config, tokenizer, prepared.image_width)
    for parameter in model.bridge.head.parameters():
        torch.nn.init.normal_(parameter, std=0.1)  # A new head passes no gradient to the image.
    trainer = Trainer(config, prepared, model.to(choose_device(config.device)), tokenizer, None, ranks)
    model.train()
    return trainer


def gradients(overrides, ranks=ALONE):
    """With the loss terms."""
    trainer = trainer_for(overrides, ranks)
    terms = trainer.accumulator.backpropagate(trainer.loader.step(0), trainer.weighted_objectives)
    found = {name: parameter.grad.view(parameter.shape) for name, parameter in trainer.model.named_parameters()}
    found |= {name: ranks.all_reduce(term) for name, term in terms.items()}
    return {name: tensor.flatten() for name, tensor in collected(found, ranks).items()}


def features_of_both_passes(overrides):
    trainer, seen = trainer_for(overrides), []
    trainer.accumulator.network.register_forward_hook(lambda _, __, output: seen.append(output[0]))
    trainer.accumulator.backpropagate(trainer.loader.step(0), trainer.weighted_objectives)
    return seen[: len(seen) // 2], seen[len(seen) // 2 :]


@pytest.mark.parametrize("loss", [{}, SIGLIP, {"losses": {"token_contrastive": 0.3, "imagine": 1}}, WORDS])
@pytest.mark.parametrize("parts", [2, 3, 4, 8])
def test_accumulated_gradients_equal_the_whole_batchs(tmp_path, loss, parts):
    overrides = uneven_data(tmp_path) | loss
    whole = gradients(overrides)
    assert whole["bridge.log_logit_scale"].abs() > 1e-3
    torch.testing.assert_close(gradients(overrides | {"train.accumulate": parts}), whole)


def test_accumulation_replays_dropout(tmp_path):
    overrides = uneven_data(tmp_path) | {"train.accumulate": 2, "model.vision.options.patch_size": 8}
    first, second = features_of_both_passes(overrides | DROPOUT | {"train.patch_dropout": 0.5})
    torch.testing.assert_close(first, second, atol=1e-6, rtol=0)
    assert not torch.allclose(first[0][1], features_of_both_passes(overrides)[0][0][1], atol=1e-3)


def test_activation_checkpointing_changes_no_gradient_and_keeps_less(tmp_path):
    def measure(**changes):
        kept = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.numel()) or t, lambda t: t):
            return gradients(uneven_data(tmp_path) | DROPOUT | changes), sum(kept)

    (plain, more), (checkpointed, less) = measure(), measure(**{"train.activation_checkpointing": True})
    torch.testing.assert_close(checkpointed, plain)
    assert less < 0.7 * more


def test_compiled_blocks_give_the_same_gradients(tmp_path):
    overrides, graphs = uneven_data(tmp_path), []
    with torch.compiler.set_stance(force_backend=lambda graph, _: graphs.append(graph) or graph):  # needs no compiler
        compiled = gradients(overrides | {"train.compile": True})
    torch.testing.assert_close(compiled, gradients(overrides))
    assert len(graphs) >= 3


def test_bf16_gradients_point_the_same_way(tmp_path):
    exact, rounded = (gradients(uneven_data(tmp_path) | {"train.precision": name}) for name in ("fp32", "bf16"))
    for name in ("text.transformer.wte.weight", "bridge.head.blocks.0.key_value.weight"):
        assert torch.cosine_similarity(exact[name], rounded[name], dim=0) > 0.99 and not exact[name].equal(
            rounded[name]
        )


@pytest.mark.parametrize(("native", "width", "dtype"), [(1, 256, "bfloat16"), (1, 64, "float32"), (0, 256, "float32")])
def test_a_cpu_trains_in_bf16_where_that_is_faster(tmp_path, monkeypatch, native, width, dtype):
    lm = trainer_for(uneven_data(tmp_path) | {"model.text.config.n_embd": width}).model.text
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": native})
    assert training_dtype(lm, "auto") == getattr(torch, dtype)


def reads_back(operation, args):
    """Whether the host would wait for a GPU here. Indexing waits only if an index is a mask."""
    if operation.overloadpacket in (torch.ops.aten.index, torch.ops.aten.index_put, torch.ops.aten.index_put_):
        return any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1])
    return bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operation.tags))


@pytest.mark.parametrize(
    ("action", "waits"),
    [(lambda x: x[x > 0], True), (lambda x: x.sum().item(), True), (lambda x: x[torch.tensor([0, 1])], False)],
)
def test_the_check_for_values_read_back_can_fail(action, waits):
    found = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            found.append(reads_back(operation, args))
            return operation(*args, **kwargs or {})

    with Watch():
        action(torch.ones(3))
    assert any(found) == waits


def test_a_step_reads_no_value_back_and_never_holds_all_logits(tmp_path, monkeypatch):
    monkeypatch.setattr("grounding_encoders.output_layer.LOGITS_AT_ONCE", {"cpu": 5000})
    trainer, waits, logit_rows = trainer_for(uneven_data(tmp_path) | {"train.accumulate": 2}), [], []
    vocabulary = trainer.model.text.config.vocab_size

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            result = operation(*args, **kwargs or {})
            if reads_back(operation, args):
                waits.append(str(operation))
            if isinstance(result, torch.Tensor) and result.shape[-1:] == (vocabulary,) and not operation.is_view:
                logit_rows.append(result.numel() // vocabulary)
            return result

    step = trainer.loader.step(0)
    with Watch():
        trainer.take_step(step)
    assert not waits and 0 < max(logit_rows) <= 5000 // vocabulary + 1 < step.tokens / 4


def test_the_flop_count_is_torchs(tmp_path):
    trainer = trainer_for(
        uneven_data(tmp_path) | {"losses": {"blind": 0, "caption": 0, "replay": 0}, "arms": ["grounded"]}
    )
    for counter in (ours := FlopCounter()), (theirs := FlopCounterMode(display=False)):
        with counter:
            trainer.accumulator.backpropagate(trainer.loader.step(0), trainer.weighted_objectives)
    assert ours.total == theirs.get_total_flops() > 0
