"""`evaluate` on any public model and on one in memory, and the folder that it writes."""

import json
import random
import shutil

import numpy as np
import peft
import pytest
import torch
import transformers

import grounding
from grounding.inference.evaluation import OpenModel
from grounding_eval.grading import grade
from grounding_eval.questions import Question, Task, continuations
from grounding_eval.readouts.probe import noun_states
from grounding_eval.scoring.similarity import NOUNS
from helpers import picture, read_rows, tiny_model, write_rows
from test_scoring import by_definition, logprobs

ITEMS = [{"context": f"the {'lid ' * n}jar is", "choices": ["red", "green"], "label": n % 2} for n in range(12)]
TINY = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}


@pytest.fixture
def task(tmp_path):
    return write_rows(tmp_path / "jars.jsonl", ITEMS)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("base"))


def in_memory(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder), transformers.AutoTokenizer.from_pretrained(folder)


def with_lora(lm):
    options = {"target_modules": ["c_attn"], "fan_in_fan_out": True, "init_lora_weights": False}
    return peft.get_peft_model(lm, peft.LoraConfig(r=2, task_type="CAUSAL_LM", **options)).eval()


def expected_score(lm, tokenizer):
    return by_definition(lm, tokenizer.encode("the jar is"), tokenizer.encode(" red", add_special_tokens=False))


def score_of(folder):
    return logprobs(OpenModel(folder).scorer, [("the jar is", " red")])[0]


@pytest.mark.filterwarnings("ignore:Found missing adapter keys")
@pytest.mark.parametrize("beside_base", [False, True])
def test_an_adapter_is_applied_or_refused(base, tmp_path, beside_base):
    lm, tokenizer = in_memory(base)
    untuned, adapted = expected_score(lm, tokenizer), with_lora(lm)
    adapted.save_pretrained(tmp_path)
    config = json.loads((tmp_path / "adapter_config.json").read_text())
    if beside_base:
        shutil.copytree(base, tmp_path, dirs_exist_ok=True)
        config["base_model_name_or_path"] = str(tmp_path / "gone")
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    assert score_of(tmp_path) == pytest.approx(expected_score(adapted, tokenizer), abs=2e-4) != untuned
    (tmp_path / "adapter_config.json").write_text(json.dumps(config | {"target_modules": ["c_fc"]}))
    with pytest.raises(grounding.GroundingError, match="does not fit"):
        score_of(tmp_path)
    (tmp_path / "adapter_model.safetensors").rename(tmp_path / "adapter_model.bin")
    with pytest.raises(grounding.GroundingError, match="safetensors"):
        score_of(tmp_path)


def test_the_lm_inside_a_vision_language_model_scores_as_the_whole(base, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    text = TINY | {"model_type": "llama", "vocab_size": len(tokenizer), "initializer_range": 0.3, "pad_token_id": None}
    config = transformers.Idefics3Config(text_config=text, vision_config=TINY | {"image_size": 32}, pad_token_id=None)
    vlm = transformers.Idefics3ForConditionalGeneration(config).eval()
    vlm.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    assert score_of(tmp_path) == pytest.approx(expected_score(vlm, tokenizer), abs=2e-4)
    assert type(OpenModel(tmp_path).scorer.lm) is transformers.LlamaForCausalLM


def saved_encoder(kind, folder, base):
    """Returns the model's own embedding of one text."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(base, pad_token="<|end|>")
    text = TINY | {"vocab_size": len(tokenizer), "max_position_embeddings": 32, "eos_token_id": 1, "pad_token_id": 1}
    torch.manual_seed(0)
    if kind == "open_clip":
        import open_clip
        from safetensors.torch import save_file

        vision = {"layers": 1, "width": 64, "patch_size": 16, "image_size": 16}
        sizes = {"embed_dim": 8, "vision_cfg": vision, "text_cfg": {"layers": 2, "width": 16, "heads": 2}}
        model = open_clip.CLIP(**sizes).eval()
        save_file(model.state_dict(), folder / "open_clip_model.safetensors")
        (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": sizes}))
        return lambda text: model.encode_text(open_clip.tokenize([text]))[0]
    tokenizer.save_pretrained(folder)
    if kind == "sentences":
        model = transformers.BertModel(transformers.BertConfig(**text, initializer_range=0.3)).eval()
        model.save_pretrained(folder)
        modules = [{"path": "", "type": "x.Transformer"}, {"path": "pool", "type": "x.Pooling"}]
        (folder / "modules.json").write_text(json.dumps(modules))
        write_rows(folder / "pool/config.json", [{"pooling_mode_cls_token": False, "pooling_mode_mean_tokens": True}])
        return lambda text: model(torch.tensor([tokenizer.encode(text)])).last_hidden_state[0].mean(0)
    config = transformers.AutoConfig.for_model(kind, text_config=text, vision_config=TINY | {"image_size": 32})
    model = transformers.AutoModel.from_config(config).eval()
    model.save_pretrained(folder)
    transformers.SiglipImageProcessor(size={"height": 32, "width": 32}).save_pretrained(folder)
    padded = {"padding": "max_length", "max_length": 32, "return_tensors": "pt"}
    return lambda text: model.get_text_features(tokenizer(text, **padded)["input_ids"]).pooler_output[0]


@pytest.mark.parametrize("kind", ["clip", "siglip", "open_clip", "sentences"])
@torch.no_grad()
def test_a_text_encoder_answers_by_similarity_less_the_mean_noun(base, tmp_path, kind):
    embed = saved_encoder(kind, tmp_path, base)
    scorer, choices = OpenModel(tmp_path).scorer, ("red", "green")

    def unit(text):
        return torch.nn.functional.normalize(embed(text), dim=0)

    question = Question("jar", "jar", choices, continuations("the jar is", choices), objects=("jar",))
    query = unit("the jar is") - torch.stack([unit(f"the {noun} is") for noun in NOUNS.split()]).mean(0)
    scorer.expect([Task("colors", [question])])
    found = np.array(grade(Task("colors", [question]), scorer)[0][0]["logprobs"]) / scorer._encoder.logit_scale
    assert found == pytest.approx([float(query @ unit(choice)) for choice in choices], abs=1e-5)
    states = noun_states(scorer.lm, scorer.tokenizer, ["jar", "green apple"])
    assert states["jar"].shape == (3 * 16,) and not np.allclose(states["jar"], states["green apple"])
    with pytest.raises(grounding.UsageError, match="predicts words"):
        scorer.expect([Task("text", [question], "perplexity")])


def test_siglip_reads_lower_case_whatever_its_tokenizer_does(base, tmp_path):
    saved_encoder("siglip", tmp_path, base)
    (tmp_path / "a.jpg").write_bytes(picture())
    lower, upper, other = grounding.load(tmp_path).score([tmp_path / "a.jpg"], ["a red jar", "A Red Jar", "a lid"])[0]
    assert lower == pytest.approx(upper, abs=1e-6) != other


def everything_about(model):
    modules = [(name, id(each), each.training, sorted(vars(each))) for name, each in model.named_modules()]
    hooks = [(len(each._forward_hooks), len(each._forward_pre_hooks)) for each in model.modules()]
    weights = [(each.dtype, each.requires_grad, each.tolist()) for each in model.parameters()]
    return modules, hooks, weights, torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()


@pytest.mark.parametrize("wrap", [lambda lm: lm, with_lora, torch.nn.DataParallel, torch.compile])
def test_a_model_in_memory_is_scored_and_left_as_it_was(base, task, tmp_path, wrap):
    lm, tokenizer = in_memory(base)
    model = wrap(lm).bfloat16().float()
    expected = expected_score(lm, tokenizer)
    model.bfloat16().train()
    lm.transformer.h[0].eval().requires_grad_(False)
    before = everything_about(model)
    with torch.autocast("cpu"):
        result = grounding.evaluate((model, tokenizer), task, out=tmp_path / "out")
    assert everything_about(model) == before and result["model"].endswith("(in memory)")
    assert read_rows(tmp_path / "out/scores.jsonl")[0]["logprobs"][0] == pytest.approx(expected, abs=2e-4)


def test_every_accuracy_has_an_interval(base, task, tmp_path):
    scores = grounding.evaluate(base, task, out=tmp_path / "out")["tasks"]["jars"]
    assert 0 < scores["low"] < scores["acc"] < scores["high"] < 1
    assert set(scores["intervals"]) == {"acc", "acc_norm"}


@pytest.mark.parametrize("name", ["questions.jsonl", "scores.jsonl", "scores.json"])
def test_eval_replaces_no_file_that_it_did_not_write(base, task, tmp_path, name):
    grounding.evaluate(base, task, out=tmp_path / "used")
    for folder in ("new", "used") if name != "scores.jsonl" else ("new",):
        before = write_rows(tmp_path / folder / name, ITEMS).read_bytes()
        with pytest.raises(grounding.GroundingError, match=name):
            grounding.evaluate(base, "world_size", out=tmp_path / folder)
        assert (tmp_path / folder / name).read_bytes() == before


def test_stored_scores_never_pass_for_those_of_another_path(base, task, tmp_path):
    for plain in (False, True):
        grounding.evaluate(base, task, out=tmp_path / str(plain), plain=plain)
        with pytest.raises(grounding.GroundingError, match="--plain"):
            grounding.evaluate(base, task, out=tmp_path / str(plain), plain=not plain)
