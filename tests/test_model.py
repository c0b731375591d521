import math
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from open_clip.loss import ClipLoss, SigLipLoss

import grounding
from grounding.config.objectives import OBJECTIVES
from grounding.distributed import Distributed
from grounding.model.batch import Batch, Packing, Pairing, TextBatch, image_index, pack_rows
from grounding.model.building import build_model
from grounding.model.joint import JointModel
from grounding.model.targets import NextToken
from grounding.objectives import attach_objectives, objective_class
from grounding.objectives.base import Setup
from grounding_encoders import layers, output_layer
from grounding_encoders.hubness import HubCorrection
from grounding_encoders.text import load_language_model
from grounding_encoders.tokenization import encode_captions, first_words_whole, load_tokenizer
from grounding_encoders.vision import build_vision_tower
from helpers import MASKABLE_ARCHITECTURES, tiny_model, tiny_vision_tower

EXPERTS = {"num_experts": 4, "num_experts_per_tok": 1}
PACKED, PADDED = Packing(32, 128), Packing(32, 0)


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return load_tokenizer(str(tiny_model(tmp_path_factory.mktemp("lm"))))


def objective(name):
    """One that has no parameters."""
    return objective_class(name)(None)


def test_the_table_of_objectives_says_what_each_needs():
    assert {name: objective_class(name).needs for name in OBJECTIVES} == OBJECTIVES


def joint_model(tokenizer, **overrides):
    config = grounding.load_config(overrides=overrides).for_run("grounded", 0)
    model = build_model(config, tokenizer, 64).eval()
    attach_objectives(config.loss_weights(config.arm), Setup(config, model, tokenizer, 64))
    for parameter in model.bridge.head.parameters():
        torch.nn.init.normal_(parameter, std=0.2)  # A new head does nothing, and so could hide a leak.
    return model


@pytest.fixture
def model(tokenizer):
    return joint_model(tokenizer)


def batch_of(captions, packing=PACKED):
    images = torch.randint(256, (len(captions), 32, 32, 3), generator=torch.Generator().manual_seed(0))
    index = image_index([len(caption) - 1 for caption in captions], torch.as_tensor)
    return Batch(TextBatch.of(NextToken().on(captions), packing, torch.as_tensor), images, index)


def pairing_of(image_ids, captions):
    return Pairing.of(image_ids, captions, slice(0, len(image_ids)), torch.as_tensor)


def losses(model, batch):
    outputs = model(batch)
    found = {name: objective(name).losses(model, batch, outputs)[name].item() for name in ("blind", "caption")}
    return found | {"features": objective("contrastive").features(model, batch, outputs)[1].sum().item()}


@pytest.mark.parametrize("name", ["contrastive", "siglip"])
def test_contrastive_losses_and_gradients_equal_open_clips(tokenizer, name):
    model = joint_model(tokenizer, losses={"contrastive": 0, name: 1})
    captions = [[0, 5 + number, 1] for number in range(9)]
    batch, pairing = batch_of(captions), pairing_of(range(9), [[caption] for caption in captions])
    outputs = model(batch)
    loss = model.objectives[name]
    ours = loss.compare(*loss.features(model, batch, outputs), pairing, Distributed())[name]
    features = model.image_features(outputs.image_tokens), model.text_features(batch.text, outputs.text_states)
    peer = SigLipLoss() if name == "siglip" else ClipLoss()
    theirs = peer(*features, model.logit_scale, loss.logit_bias if name == "siglip" else None)
    torch.testing.assert_close(ours, theirs)
    gradients = (
        torch.autograd.grad(loss, [*model.parameters()], retain_graph=True, allow_unused=True)
        for loss in (ours, theirs)
    )
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["contrastive", "siglip"])
def test_pairs_that_share_an_image_or_a_caption_are_not_negatives(tokenizer, name):
    compare = joint_model(tokenizer, losses={"contrastive": 0, name: 1}).objectives[name].compare

    def loss(pairing):
        directions = 2 * torch.eye(3) - 1
        images, texts = torch.eye(3)[[0, 0, 1, 1, 2]], directions[[0, 0, 1, 1, 2, 2]]
        return compare(100 * images, texts, pairing, Distributed())[name]

    assert loss(pairing_of([7, 7, 8, 9, 10], [[[1]], [[2]], [[3]], [[3]], [[4], [5]]])) < 1e-6
    assert loss(pairing_of([6, 7, 8, 9, 10], [[[1]], [[2]], [[3]], [[3]], [[4], [5]]])) > 0.1
    assert loss(pairing_of([7, 7, 8, 9, 10], [[[1]], [[2]], [[3]], [[6]], [[4], [5]]])) > 0.1


@pytest.mark.parametrize(("name", "logit"), [("contrastive", 3.0), ("siglip", -math.log(4))])
def test_the_chance_level_is_the_loss_of_the_best_constant_logit(tokenizer, name, logit):
    compare = joint_model(tokenizer, losses={"contrastive": 0, name: 1}).objectives[name].compare
    pairing = pairing_of(range(5), [[[number]] for number in range(5)])
    terms = compare(torch.full((5, 1), logit), torch.ones(5, 1), pairing, Distributed())
    torch.testing.assert_close(terms[f"{name}/chance"], terms[name])


def test_a_tower_whose_padding_token_has_a_zero_embedding_can_train(tmp_path):
    lm = load_language_model(str(tiny_model(tmp_path, "llama")))
    lm.get_input_embeddings().weight.data[1] = 0
    assert output_layer.OutputLayer(lm).scale == 1


def test_a_batch_with_no_negatives_has_no_loss_and_finite_gradients():
    images = torch.ones(2, 3, requires_grad=True)
    loss = objective("contrastive").compare(images, images, pairing_of([7, 7], [[[1]], [[2]]]), Distributed())[
        "contrastive"
    ]
    assert loss == 0 and not torch.autograd.grad(loss, images)[0].any()


@given(st.lists(st.lists(st.integers(0, 9), min_size=1, max_size=40), min_size=1, max_size=30), st.integers(1, 64))
def test_packing_keeps_every_token_and_ends_rows_level(texts, row_length):
    text = TextBatch.of(NextToken().on(texts), Packing(row_length, 99), torch.as_tensor)
    assert text.tokens.flatten()[text.places].tolist() == [token for own in texts for token in own]
    assert text.positions.flatten()[text.places].tolist() == [place for own in texts for place in range(len(own))]
    assert text.targets.tolist() == [token for own in texts for token in own[1:]]
    lengths = list(map(len, texts))
    fills = np.bincount(pack_rows(lengths, row_length)[0], lengths)
    assert len(set(text.places.tolist())) == sum(lengths) and fills.max() - fills.min() <= max(lengths)


def test_no_position_sees_the_future_or_another_sample_of_its_row(model):
    def states(captions):
        batch = batch_of(captions)
        assert len(batch.text.tokens) == 1
        outputs = model(batch)
        blind = batch.text.predictors(outputs.text_states)
        return torch.stack([blind, model.caption_states(blind, outputs.image_tokens, batch.image_index)])

    before, after = states([[0, 5, 6, 7, 8, 1], [0, 9, 1]]), states([[0, 5, 6, 70, 80, 1], [0, 9, 1]])
    moved = (before - after).abs().amax(-1) > 1e-6
    assert moved.tolist() == 2 * [[False, False, False, True, True, False, False]]


@pytest.mark.parametrize("model_type", [*sorted(MASKABLE_ARCHITECTURES), "bloom", "gpt_neo", "mamba"])
def test_the_blind_loss_and_its_gradients_are_the_towers_own(tmp_path, model_type, monkeypatch):
    """Id 0 is both the padding and a real token here, and the end token counts."""
    monkeypatch.setitem(output_layer.LOGITS_AT_ONCE, "cpu", 2000)
    sizes = {"gemma2": {"final_logit_softcapping": 2.0}, "granite": {"logits_scaling": 4.0}}
    sizes |= {"gptj": {"rotary_dim": 4}, "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 4}}
    sizes |= {"olmoe": EXPERTS, "qwen3_moe": EXPERTS | {"moe_intermediate_size": 16}}
    sizes |= {"opt": {"ffn_dim": 48, "word_embed_proj_dim": 16}}
    lm = load_language_model(str(tiny_model(tmp_path, model_type, **sizes.get(model_type, {}))))
    captions = [[0, 5, 0, 0, 1], [0, 9, 1], [0, *range(20, 50), 1], [0, *range(60, 85), 1], [0, 7, 8, 1]]
    model, batch = JointModel(lm, None, None), batch_of(captions, Packing.of(lm))
    assert len(batch.text.tokens) == (5 if model_type in ("bloom", "mamba") else 2)
    ours = objective("blind").losses(model, batch, model(batch))["blind"]
    alone = [
        F.cross_entropy(lm(torch.tensor([c])).logits[0, :-1], torch.tensor(c[1:]), reduction="none") for c in captions
    ]
    theirs = torch.cat(alone).mean()
    torch.testing.assert_close(ours, theirs)
    gradients = (torch.autograd.grad(3 * loss, [*lm.parameters()]) for loss in (ours, theirs))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)


def test_no_loss_depends_on_packing_or_padding(model):
    captions = [[0, 5, 0, 0, 1], [0, 9, 1], [0, *range(20, 40), 1]]
    padded = batch_of(captions, PADDED)
    assert losses(model, batch_of(captions)) == pytest.approx(losses(model, padded), abs=1e-5)
    before, width = losses(model, padded), padded.text.tokens.shape[1]
    padded.text.tokens = F.pad(padded.text.tokens, (0, 9), value=1)
    padded.text.places += padded.text.places // width * 9
    assert losses(model, padded) == pytest.approx(before, abs=1e-5)


def test_captions_that_share_one_pass_of_their_image_lose_the_same(model):
    captions = [[0, 5, 6, 1], [0, 9, 1], [0, 7, 8, 9, 1]]
    apart, shared = batch_of(captions), batch_of(captions)
    apart.images, shared.images = apart.images[[0, 0, 1]], shared.images[:2]
    shared.image_index = image_index([3 + 2, 4], torch.as_tensor)
    assert losses(model, shared) == pytest.approx(losses(model, apart), abs=1e-5)


def test_images_reach_the_head_and_never_the_tower(model):
    batch = batch_of([[0, 5, 6, 1], [0, 9, 1]])
    before = losses(model, batch)
    batch.images = 255 - batch.images
    after = losses(model, batch)
    assert after["blind"] == before["blind"] and after["caption"] != before["caption"]


def test_the_logit_scale_is_clamped(model):
    model.bridge.log_logit_scale.data.fill_(math.log(500))
    model.clamp_logit_scale()
    assert model.logit_scale.item() == pytest.approx(100)


def test_a_querys_first_word_is_spelled_as_inside_a_sentence():
    def like_gpt2(texts, **_):
        return {"input_ids": [re.findall(r" \w+|\w", text) for text in texts]}

    assert first_words_whole(like_gpt2, ["snow", "a snow", "Snow", ""]) == [" snow", "a snow", "Snow", ""]


def test_a_caption_that_spells_the_end_token_stays_text(tokenizer):
    (tokens,) = encode_captions(tokenizer, ["a <|end|> b"], 64)
    assert tokens.count(tokenizer.eos_token_id) == 1 and len(encode_captions(tokenizer, ["x y " * 99], 8)[0]) == 8


@pytest.mark.parametrize(
    ("library", "name", "options"),
    [
        ("timm", "test_vit", {}),
        ("timm", "test_resnet", {}),
        ("timm", "swin_tiny_patch4_window7_224", {"depths": [1, 1, 1, 1], "embed_dim": 24}),
        ("open_clip", "ViT-S-32-alt", {"vision_cfg": {"layers": 1, "width": 64, "patch_size": 16, "image_size": 64}}),
        ("transformers", None, {"model_type": "resnet", "depths": [1, 1], "hidden_sizes": [8, 16]}),
        ("transformers", None, {"model_type": "clip_vision_model", "hidden_size": 24, "num_hidden_layers": 1}),
    ],
)
def test_vision_towers_of_each_library_train(library, name, options):
    tower = build_vision_tower(library, name, False, 64, options, grid=2).train()
    tokens = tower(torch.randint(256, (3, 64, 64, 3), dtype=torch.uint8))
    assert tokens.shape == (3, 5, tower.width) and not tower.text_supervised
    tokens[:, 0].square().sum().backward()
    assert next(parameter for parameter in tower.parameters() if parameter.ndim == 4).grad.abs().sum() > 0


@pytest.mark.parametrize(
    ("library", "name", "options"),
    [
        ("timm", "test_vit", {}),
        ("open_clip", "ViT-S-32-alt", {"vision_cfg": {"layers": 1, "width": 64, "patch_size": 16, "image_size": 64}}),
        ("transformers", None, {"model_type": "vit", "hidden_size": 24, "num_hidden_layers": 1, "image_size": 64}),
    ],
)
def test_patches_are_dropped_in_training_only(library, name, options):
    tower, pixels = build_vision_tower(library, name, False, 64, options, None), torch.rand(3, 64, 64, 3)
    layers.drop_patches(tower, 0.5, lambda: tower(pixels))
    assert tower.eval()(pixels).shape[1] - tower.train()(pixels).shape[1] == 8


def test_a_convolutional_tower_cannot_drop_patches_and_its_frozen_layers_keep_their_statistics():
    tower, pixels = build_vision_tower("timm", "test_resnet", False, 64, {}, None), torch.rand(3, 64, 64, 3)
    layers.freeze_first(tower, 2, lambda: tower(pixels))
    layers.hold_frozen_statistics(tower.train())
    tower(pixels)
    assert [getattr(tower.network, f"layer{n}")[0].bn1.num_batches_tracked.item() for n in (1, 2, 3, 4)] == [0, 0, 1, 1]
    with pytest.raises(grounding.UsageError, match="cannot drop patches"):
        layers.drop_patches(tower, 0.5, lambda: tower(pixels))


def test_missing_open_clip_weights_are_an_error():
    with pytest.raises(grounding.GroundingError, match="ViT-S-32-alt"):
        build_vision_tower("open_clip", "ViT-S-32-alt", True, None, {}, None)


def test_a_model_that_reads_ahead_is_refused(tmp_path):
    with pytest.raises(grounding.GroundingError, match="not a causal"):
        load_language_model(str(tiny_model(tmp_path, "bert-generation")))


def test_pickled_weights_are_never_loaded(tmp_path):
    torch.save(load_language_model(str(tiny_model(tmp_path))).state_dict(), tmp_path / "pytorch_model.bin")
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(grounding.GroundingError, match="safetensors"):
        load_language_model(str(tmp_path))


def test_a_tower_that_has_read_captions_is_flagged(tmp_path):
    import transformers

    config = transformers.SiglipVisionConfig(hidden_size=24, intermediate_size=8, num_hidden_layers=1, image_size=32)
    transformers.SiglipVisionModel(config).save_pretrained(tmp_path / "tower")
    transformers.SiglipImageProcessor(size={"height": 32, "width": 32}).save_pretrained(tmp_path / "tower")
    folders = tmp_path / "tower", tiny_vision_tower(tmp_path / "clip" / "retrieval")
    flags = [
        build_vision_tower("transformers", str(folder), True, None, {}, None).text_supervised for folder in folders
    ]
    assert flags == [True, False]


def test_the_hub_correction_is_a_cosine_of_unit_vectors():
    torch.manual_seed(0)
    bank_images, bank_texts, images, texts = (F.normalize(torch.randn(n, 32) + 0.3, dim=1) for n in (64, 64, 7, 9))
    hubs = HubCorrection(32, 0.75)
    hubs.fill(bank_images, bank_texts)
    corrected = hubs(images, False), hubs(texts, True)
    crowding = [(15 * own @ bank.T).logsumexp(1) / 15 for own, bank in ((images, bank_texts), (texts, bank_images))]
    offset = corrected[0] @ corrected[1].T * hubs.stretch - (
        images @ texts.T - 0.75 * (crowding[0][:, None] + crowding[1])
    )
    assert offset.max() - offset.min() < 1e-5
    torch.testing.assert_close(torch.cat(corrected).norm(dim=1), torch.ones(16))
