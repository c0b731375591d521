"""Masked, banded, mixture-of-experts and encoder-decoder models."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers
from hypothesis import given
from hypothesis import strategies as st
from transformers.models.olmoe.modeling_olmoe import load_balancing_loss_func

import grounding
from grounding.distributed import Distributed
from grounding.model.batch import Batch, Packing, TextBatch
from grounding.model.joint import JointModel
from grounding.model.targets import MaskedTokens, NextToken, targets_for
from grounding_encoders.text import context_window
from grounding_eval.scoring import scorer_for
from helpers import ONE_TASK, find, read_rows, tiny_model
from test_gradients import gradients, trainer_for, uneven_data
from test_model import objective
from test_scoring import load, logprobs, requests

CAPTIONS = [[0, 5, 7, 7, 1], [0, 9, 1], [0, *range(20, 50), 1], [0, *range(60, 85), 1], [0, 7, 8, 1]]
ENCODERS = ["bert", "distilbert", "roberta", "xlm-roberta", "electra", "roformer"]
T5 = {"d_kv": 8, "d_ff": 48, "decoder_start_token_id": 3, "num_decoder_layers": 2}


def tower_of(name):
    config = grounding.load_config(f"world-{name}")
    return {"model.text": config.model.text.model_dump(), "losses": config.losses}


def text_only(lm, examples):
    return JointModel(lm, None, None), Batch(
        TextBatch.of(examples, Packing.of(lm), torch.as_tensor), torch.empty(0), None
    )


@given(
    st.lists(st.lists(st.integers(4, 9), max_size=30), min_size=1, max_size=9), st.floats(0.01, 1), st.integers(0, 9)
)
def test_masking_hides_exactly_what_it_asks_for(words, share, seed):
    texts = [[0, *middle, 1] for middle in words]
    for text, (inputs, places, targets) in zip(texts, MaskedTokens(0, 2, 1, share).on(texts, seed), strict=True):
        assert [place for place, token in enumerate(inputs) if token != text[place]] == list(places)
        assert {inputs[place] for place in places} <= {2} and targets == [text[place] for place in places]
        assert bool(places) == (len(text) > 2) and (inputs[0], inputs[-1]) == (0, 1)


@pytest.mark.parametrize("model_type", ENCODERS)
def test_the_masked_loss_is_the_towers_own(tmp_path, model_type):
    lm, tokenizer = load(tmp_path, model_type)
    examples = targets_for(lm, tokenizer, 0.3).on(CAPTIONS)
    model, batch = text_only(lm, examples)
    assert len(batch.text.tokens) == (5 if model_type == "roformer" else 2)
    alone = [
        F.cross_entropy(lm(torch.tensor([inputs])).logits[0, places], torch.tensor(targets), reduction="none")
        for inputs, places, targets in examples
    ]
    torch.testing.assert_close(objective("blind").losses(model, batch, model(batch))["blind"], torch.cat(alone).mean())


def test_no_pass_of_a_masked_tower_sees_a_hidden_token(monkeypatch):
    def seen(trainer):
        model, (batch,) = trainer.model, trainer.loader.step(0).microbatches
        outputs = model(batch)
        sighted = model.caption_states(
            batch.text.predictors(outputs.text_states), outputs.image_tokens, batch.image_index
        )
        return batch.text, [outputs.text_states, sighted, *objective("contrastive").features(model, batch, outputs)]

    trainer = trainer_for(ONE_TASK | tower_of("masked"))
    text, before = seen(trainer)
    samples, captions = trainer.loader.samples(0)
    changed, starts = copy.deepcopy(captions), text.lengths.cumsum(0) - text.lengths
    for place in text.predicting:
        changed[text.owners[place]][0][place - starts[text.owners[place]]] = 77
    monkeypatch.setattr(trainer.loader, "samples", lambda _: (samples, changed))
    other, after = seen(trainer)
    assert set(other.targets.tolist()) == {77} != set(text.targets.tolist())
    assert all(map(torch.equal, before, after))


@pytest.mark.parametrize("model_type", ENCODERS)
@torch.no_grad()
def test_masked_scores_follow_their_definition(tmp_path, model_type):
    lm, tokenizer = load(tmp_path, model_type)
    fast, plain = scorer_for(lm, tokenizer), scorer_for(lm, tokenizer, plain=True)
    assert logprobs(fast, requests()) == pytest.approx(logprobs(plain, requests()), abs=2e-4)

    def chance(text, word):
        tokens = tokenizer.encode(text.replace("_", "<|mask|>"))
        (target,) = tokenizer.encode(word, add_special_tokens=False)
        return lm(torch.tensor([tokens])).logits[0, tokens.index(2)].log_softmax(0)[target].item()

    asked = [("the [MASK] or the", " the"), ("the", " the the")]
    expected = [chance("the _ or the", " the"), chance("the _ the", " the") + chance("the the _", " the")]
    assert logprobs(fast, asked) == pytest.approx(expected, abs=2e-4)
    # The later pieces of a word are hidden with each piece.
    word, start = tokenizer.encode(" zq", add_special_tokens=False), tokenizer.encode("the")[:-1]
    rows = torch.tensor([[*start, *word[:n], *[2] * (len(word) - n), 1] for n in range(len(word))])
    pieces = [lm(rows).logits[n, len(start) + n].log_softmax(0)[token].item() for n, token in enumerate(word)]
    assert len(word) == 3 and logprobs(fast, [("the", " zq")]) == pytest.approx([sum(pieces)], abs=2e-4)


def test_a_masked_model_cuts_a_long_context_on_the_left(tmp_path):
    lm, tokenizer = load(tmp_path, "roberta", max_position_embeddings=20)
    long, fitting = scorer_for(lm, tokenizer).score([("zz" + " the" * 40, " the"), (" the" * 13, " the")])
    assert context_window(lm) == 16 and long.truncated and not fitting.truncated
    assert long.logprob == pytest.approx(fitting.logprob)


def test_a_model_of_whole_sentences_gets_one_period(tmp_path):
    lm, tokenizer = load(tmp_path, "bert")
    asked = [("the", " red"), ("the [MASK].", " red")]
    bare, dotted = logprobs(scorer_for(lm, tokenizer), asked)
    tokenizer.sep_token = tokenizer.eos_token
    assert logprobs(scorer_for(lm, tokenizer), asked) == [dotted, dotted] and bare != dotted


def test_a_causal_model_reads_a_blank_filled_in(tmp_path):
    scorer = scorer_for(*load(tmp_path))
    assert logprobs(scorer, [("the? [SEP] is [MASK].", " red")]) == logprobs(scorer, [("the? is", " red.")])


def test_an_encoder_decoder_scores_as_the_harness_does(tmp_path):
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    lm, tokenizer = load(tmp_path, "t5", **T5)
    asked = [request for request in requests() if request[0]]
    peer = HFLM(lm, tokenizer=tokenizer, backend="seq2seq", device="cpu", add_bos_token=True)
    expected = [score for score, _ in peer.loglikelihood([Instance("loglikelihood", {}, each, 0) for each in asked])]
    for plain in (False, True):
        assert logprobs(scorer_for(lm, tokenizer, plain), asked) == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize(("model_type", "forced"), [("mbart", None), ("m2m_100", None), ("bart", 0)])
@torch.no_grad()
def test_a_decoder_starts_as_in_generation_and_never_reads_the_answer(tmp_path, model_type, forced):
    sizes = {"decoder_layers": 1, "decoder_attention_heads": 4, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
    lm, tokenizer = load(tmp_path, model_type, **sizes, init_std=0.3, decoder_start_token_id=1)
    lm.generation_config.forced_bos_token_id = forced
    start = [1] if forced is None else [1, forced]
    context, choice = tokenizer.encode("the apple is"), tokenizer.encode(" red or", add_special_tokens=False)
    logits = lm(torch.tensor([context]), decoder_input_ids=torch.tensor([start + choice[:-1]])).logits[0]
    expected = logits[len(start) - 1 :].log_softmax(1)[range(len(choice)), choice].sum().item()
    for plain in (False, True):
        scorer = scorer_for(lm, tokenizer, plain)
        assert logprobs(scorer, [("the apple is", " red or")]) == pytest.approx([expected], abs=2e-4)
        assert scorer.plain == plain


def test_what_a_family_cannot_do_is_refused_before_training(tmp_path, shared_data):
    t5, masked = str(tiny_model(tmp_path / "t5", "t5", **T5)), tower_of("masked")
    for overrides, message in [
        ({"model.text": {"name": t5}}, "cannot be a text tower"),
        (masked | {"eval.tasks": ["world_color", "wikitext2:1"]}, "perplexity"),
        (masked | {"eval.readouts": ["imagination"]}, "causal"),
        ({"losses.balance": 1}, "mixture of experts"),
    ]:
        with pytest.raises(grounding.UsageError, match=message):
            grounding.train(None, out=tmp_path / "run", overrides=ONE_TASK | overrides)
    assert not (tmp_path / "run").exists()


def test_a_packed_row_keeps_each_texts_band(tmp_path):
    lm, _ = load(tmp_path, "gpt_neo", attention_types=[[["local"], 1]], num_hidden_layers=1, window_size=3)
    texts = [[[0, first, 6, 7, 8, 1], [0, 9, 1]] for first in (5, 50)]
    states = [model.encode_text(batch.text) for model, batch in (text_only(lm, NextToken().on(row)) for row in texts)]
    assert len(text_only(lm, NextToken().on(texts[0]))[1].text.tokens) == 1
    assert (states[0] != states[1]).any(1).tolist() == [False, True, True, True] + [False] * 5


def test_the_balance_loss_is_transformers_own_for_each_layer(tmp_path):
    lm, _ = load(tmp_path, "olmoe", num_experts=4, num_experts_per_tok=1)
    model, batch = text_only(lm, NextToken().on(CAPTIONS))
    balance = objective("balance")
    terms = balance.compare(*balance.features(model, batch, model(batch, balance.taps(model))), None, Distributed())
    alone = [lm(torch.tensor([caption]), output_router_logits=True).router_logits for caption in CAPTIONS]
    layers = [torch.cat(logits) for logits in zip(*alone, strict=True)]
    torch.testing.assert_close(terms["balance"], sum(load_balancing_loss_func((layer,), 4, 1) for layer in layers) / 2)
    torch.testing.assert_close(terms["experts/1/2"], (layers[1].argmax(1) == 2).float().mean())


@pytest.mark.parametrize("name", ["masked", "banded", "switch"])
def test_parts_give_the_gradients_of_the_whole_step(tmp_path, name):
    settings = uneven_data(tmp_path) | tower_of(name)
    torch.testing.assert_close(gradients(settings | {"train.accumulate": 3}), gradients(settings), atol=2e-5, rtol=1e-3)


@pytest.mark.parametrize("name", ["masked", "banded", "switch"])
def test_an_export_gives_the_same_scores_in_transformers(tmp_path, name):
    grounding.train(f"world-{name}", out=tmp_path / "run", overrides=ONE_TASK)
    grounding.export(tmp_path / "run", tmp_path / "lm")
    auto = transformers.AutoModelForMaskedLM if name == "masked" else transformers.AutoModelForCausalLM
    lm, tokenizer = auto.from_pretrained(tmp_path / "lm"), transformers.AutoTokenizer.from_pretrained(tmp_path / "lm")
    row = read_rows(tmp_path / "run/scores.jsonl")[0]
    text = f"{row['prompt']} {row['item']} is" + " <|mask|>" * (name == "masked")
    predicted = lm(torch.tensor([tokenizer.encode(text)])).logits[0, -2 if name == "masked" else -1].log_softmax(0)
    colors = tokenizer.encode(" red green blue yellow", add_special_tokens=False)
    assert sorted(row["logprobs"]) == pytest.approx(sorted(predicted[colors].tolist()), abs=1e-4)
    logged = find(read_rows(tmp_path / "run/metrics.jsonl"), step=7)
    if name == "switch":
        assert sum(logged[f"experts/0/{expert}"] for expert in range(4)) == pytest.approx(1)
        others = logged["blind"] + logged["caption"] + logged["contrastive"]
        assert logged["loss"] == pytest.approx(others + 0.01 * logged["balance"])
    if name == "masked":
        with pytest.raises(grounding.GroundingError, match="cannot write"):
            grounding.load(tmp_path / "run").caption([])
