import random

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from grounding import GroundingError
from grounding_encoders import text
from grounding_encoders.hardware import use_onednn
from grounding_encoders.text import load_language_model
from grounding_encoders.tokenization import encode_captions, load_tokenizer
from grounding_eval.scoring import causal, encoder_decoder, masked, scorer_for
from grounding_eval.scoring.prefix_tree import grow_trees
from helpers import MASKABLE_ARCHITECTURES, tiny_model

SETTINGS = {
    "cohere": {"logit_scale": 0.3},
    "gemma2": {"final_logit_softcapping": 2.0, "attn_logit_softcapping": 1.0, "sliding_window": 12},
    "gemma3_text": {"sliding_window": 12},
    "gptj": {"rotary_dim": 4},
    "granite": {"logits_scaling": 3.0},
    "mistral": {"sliding_window": 12},
    "opt": {"word_embed_proj_dim": 16, "ffn_dim": 48, "init_std": 0.2},
    "olmoe": {"num_experts": 4, "num_experts_per_tok": 1},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 1, "moe_intermediate_size": 16},
    "phi3": {"original_max_position_embeddings": 512},
    "qwen2": {"use_sliding_window": True, "sliding_window": 12, "max_window_layers": 1},
    "starcoder2": {"sliding_window": 12},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 12},
    "falcon": {"alibi": True},
    "mamba": {"state_size": 4},
}


def load(folder, *arguments, **options):
    tiny_model(folder, *arguments, **options)
    # AutoTokenizer would choose some architectures' own classes.
    from transformers import PreTrainedTokenizerFast

    return load_language_model(str(folder)), PreTrainedTokenizerFast.from_pretrained(folder)


def requests(count=14):
    rng, words = random.Random(0), ["the", "apple", "is", "red", "or", "green", "jar", "lid", "zz"]
    contexts = [" ".join(rng.choices(words[:4], k=rng.randrange(24))) for _ in range(count)]
    return [
        (context, " " + " ".join(rng.choices(words, k=rng.randint(1, 3)))) for context in contexts for _ in range(3)
    ]


@torch.no_grad()
def by_definition(lm, context, continuation):
    logprobs = lm(torch.tensor([context + continuation[:-1]])).logits[0, len(context) - 1 :].log_softmax(-1)
    return logprobs[range(len(continuation)), continuation].sum().item()


def logprobs(scorer, asked):
    return [score.logprob for score in scorer.score(asked)]


@pytest.mark.parametrize("model_type", [*sorted(MASKABLE_ARCHITECTURES), "bloom", "falcon", "gpt_neo", "mamba"])
def test_every_architecture_scores_as_its_own_forward_pass(tmp_path, model_type):
    lm, tokenizer = load(tmp_path, model_type, **SETTINGS.get(model_type, {}))
    scorer, asked = scorer_for(lm, tokenizer), requests()
    expected = [by_definition(lm, tokenizer.encode(a), tokenizer.encode(b, add_special_tokens=False)) for a, b in asked]
    assert logprobs(scorer, asked) == pytest.approx(expected, abs=2e-4)
    assert (scorer.settings()["path"] == "prefix tree") == (model_type not in ("bloom", "falcon", "mamba"))


def test_long_context_rotary_scaling_starts_where_it_would_alone(tmp_path):
    rotary = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "rope_theta": 1e4}
    lm, tokenizer = load(tmp_path, "phi3", rope_parameters=rotary, original_max_position_embeddings=12)
    plain, fast = (logprobs(scorer_for(lm, tokenizer, plain), requests()) for plain in (True, False))
    assert fast == pytest.approx(plain, abs=2e-4)


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    return load(tmp_path_factory.mktemp("lm"))


@pytest.mark.parametrize("trees_per_pass", [1, 4, 5])
def test_the_size_of_a_pass_changes_nothing(gpt2, trees_per_pass, monkeypatch):
    monkeypatch.setattr(causal, "TREE_SIZE", 16)
    fast = scorer_for(*gpt2, tokens_per_pass=32 * trees_per_pass).score(requests())
    plain = scorer_for(*gpt2, plain=True).score(requests())
    np.testing.assert_allclose(np.array(fast), np.array(plain), atol=2e-4)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("model_type", ["gpt2", "llama"])
def test_onednn_layers_change_nothing(tmp_path, model_type):
    lm, tokenizer = load(tmp_path, model_type)
    before = logprobs(scorer_for(lm, tokenizer), requests())
    use_onednn(lm.modules(), narrowest=1)
    assert logprobs(scorer_for(lm, tokenizer), requests()) == pytest.approx(before, abs=2e-4)


@pytest.mark.parametrize("adds_start", [True, False])
def test_there_are_never_two_start_tokens(tmp_path, adds_start):
    lm, tokenizer = load(tmp_path, adds_start=adds_start)
    scorer = scorer_for(lm, tokenizer)
    the, apple = (tokenizer.encode(text, add_special_tokens=False) for text in ("the", " apple"))
    contexts = {"the": [0] * adds_start + the, "<|start|>the": [0, *the], "": [0]}
    expected = [by_definition(lm, tokens, apple) for tokens in contexts.values()]
    assert logprobs(scorer, [(text, " apple") for text in contexts]) == pytest.approx(expected, abs=2e-4)
    assert scorer.settings()["adds_start_token"] == adds_start


def test_the_join_of_context_and_continuation(gpt2):
    lm, tokenizer = gpt2
    spaced, unspaced, spanning = logprobs(scorer_for(*gpt2), [("A: ", "x"), ("A:", " x"), ("the apple i", "s")])
    assert spaced == unspaced and len(tokenizer.tokenize(" is")) == 1
    assert spanning == pytest.approx(
        by_definition(lm, tokenizer.encode("the apple i"), tokenizer.encode("s")[1:]), abs=2e-4
    )


def test_a_long_context_is_cut_on_the_left_and_counted(tmp_path):
    lm, tokenizer = load(tmp_path, max_position_embeddings=16)
    context = "the apple is red" + " or green" * 20
    long, short = scorer_for(lm, tokenizer).score([(context, " apple is"), ("the", " apple is")])
    answer = tokenizer.encode(" apple is")[1:]
    assert long.logprob == pytest.approx(
        by_definition(lm, tokenizer.encode(context)[len(answer) - 17 :], answer), abs=2e-4
    )
    assert (long.truncated, short.truncated) == (True, False)


def test_a_fast_path_that_differs_from_the_forward_pass_is_not_taken(tmp_path):
    """The logits of this model depend on their column, which the narrowed output layer cannot know."""
    lm, tokenizer = load(tmp_path, "bert")
    assert scorer_for(lm, tokenizer).settings()["path"] == "batched"
    lm.cls.register_forward_hook(lambda _, __, logits: logits * torch.arange(1, logits.shape[1] + 1)[:, None])
    assert scorer_for(lm, tokenizer).settings()["path"] == "plain"


def test_local_attention_that_no_known_key_declares_is_found_in_use(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "_REACH_KEYS", ())
    lm, tokenizer = load(tmp_path, "mistral", sliding_window=14)
    fast, plain = scorer_for(lm, tokenizer), scorer_for(lm, tokenizer, plain=True)
    assert fast.settings()["path"] == "prefix tree"
    assert logprobs(fast, requests()) == pytest.approx(logprobs(plain, requests()), abs=2e-4)
    assert fast.settings()["path"] == "batched"


@pytest.mark.parametrize("plain", [False, True])
def test_the_output_layer_gets_a_bounded_number_of_rows(tmp_path, monkeypatch, plain):
    lm, tokenizer = load(tmp_path, "gemma2", final_logit_softcapping=2.0, sliding_window=64)
    monkeypatch.setitem(causal.LOGITS_AT_ONCE, "cpu", 16 * len(tokenizer))
    texts = [" the apple is red" * count for count in (6, 40)]  # inside the window, and beyond it
    expected = [by_definition(lm, [0], tokenizer.encode(each)[1:]) for each in texts]
    scorer, sizes = scorer_for(lm, tokenizer, plain), []
    lm.lm_head.register_forward_hook(lambda _, __, logits: sizes.append(logits.shape[:-1].numel()))
    assert logprobs(scorer, [("", each) for each in texts]) == pytest.approx(expected, rel=1e-5)
    assert max(sizes) == 16


def word_tokenizer(template="$A"):
    words = ["<s>", "</s>", "<mask>", "<unk>", "the", "snow", "is", "white", "green", "dark", "."]
    backend = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    backend.post_processor = processors.TemplateProcessing(template, special_tokens=[("<s>", 0), ("</s>", 1)])
    special = {"bos_token": "<s>", "eos_token": "</s>", "mask_token": "<mask>", "unk_token": "<unk>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **special)


FAMILIES = {"gpt2": {}, "roberta": {}, "t5": {"d_kv": 8, "d_ff": 48, "decoder_start_token_id": 3}}


@pytest.mark.parametrize("model_type", FAMILIES)
def test_unknown_tokens_give_no_score_and_equal_tokens_tie_exactly(tmp_path, model_type, monkeypatch):
    scorer = scorer_for(load(tmp_path, model_type, **FAMILIES[model_type])[0], word_tokenizer())
    for choice in (" 白色", " <", " is 白色白色"):
        with pytest.raises(GroundingError, match="unknown token <unk>"):
            scorer.score([("the snow is", " white"), ("the snow is", choice)])
    for module in (causal, masked, encoder_decoder):
        monkeypatch.setattr(module, "REQUESTS_AT_ONCE", 8)
    others = [("the " * count, " dark green") for count in range(1, 14)]
    scores = logprobs(scorer, [("the snow is", " dark white x"), *others, ("the  snow is", " dark white y")])
    assert scores[0] == scores[-1]


@pytest.mark.parametrize("model_type", FAMILIES)
def test_robertas_spelling_of_the_blank_is_the_blank(tmp_path, model_type):
    scorer = scorer_for(load(tmp_path, model_type, **FAMILIES[model_type])[0], word_tokenizer())
    angle, square = logprobs(scorer, [(f"the {blank} is white.", " snow") for blank in ("<mask>", "[MASK]")])
    assert angle == square
    with pytest.raises(GroundingError, match="more than once"):
        scorer.score([("the <mask> is <mask>.", " snow")])


@pytest.mark.parametrize(("template", "start"), [("</s> $A", [1]), ("</s> <s> $A", [1, 0])])
def test_a_text_starts_as_its_tokenizer_starts_it(gpt2, template, start):
    """XGLM's puts the end token first."""
    tokenizer = word_tokenizer(template)
    expected = by_definition(gpt2[0], [*start, 4, 5], [6])
    assert logprobs(scorer_for(gpt2[0], tokenizer), [("the snow", " is")]) == pytest.approx([expected], abs=2e-4)
    assert encode_captions(tokenizer, ["snow"], 8) == [[1, 5, 1]]


def test_nan_weights_are_an_error(tmp_path):
    lm, tokenizer = load(tmp_path)
    lm.transformer.ln_f.weight.data[0] = torch.nan
    with pytest.raises(GroundingError, match="nan"):
        scorer_for(lm, tokenizer).score(requests(1))


def test_a_folder_without_a_tokenizer_is_an_error(tmp_path):
    for path in tiny_model(tmp_path).glob("tokenizer*"):
        path.unlink()
    with pytest.raises(GroundingError, match="tokenizer"):
        load_tokenizer(str(tmp_path))


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=8).map(tuple), max_size=30), st.integers(1, 20))
def test_each_tree_node_sees_exactly_its_own_prefix(sequences, size):
    trees = list(grow_trees(sequences, size, largest_size=30))
    assert sorted(sequence for tree in trees for sequence in tree.paths) == sorted(set(sequences))
    for tree in trees:
        visible, tokens = tree.visibility(len(tree) + 2), np.array([*tree.tokens, -1, -1])
        assert len(tree) == len({sequence[: n + 1] for sequence in tree.paths for n in range(len(sequence))}) <= 30
        for sequence, path in tree.paths.items():
            for depth, node in enumerate(path):
                assert tuple(tokens[visible[node]]) == sequence[: depth + 1] and tree.depths[node] == depth
