"""Embedding, classifying and captioning, against each library's own plain use."""

import io
import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import open_clip
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

import grounding
from grounding import GroundingError, UsageError
from grounding.data.image_cache import square_pixels
from grounding.model.batch import Packing, TextBatch, image_index
from grounding.model.stored import load_model
from grounding_datasets.world import World
from helpers import encoded, tiny_model, write_tar

TEXTS = ["the apple is red or green " * 30, "a jar", "turn the lid of the café!", "a jar", "x"]


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    for number, size in enumerate([(40, 60), (64, 33), (32, 32)]):
        Image.fromarray(rng.integers(256, size=(*size, 3), dtype=np.uint8)).save(folder / f"{number}.png")
    return sorted(folder.iterdir())


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    """Held-out images of the small world, in a folder for each noun."""
    world, folder = World(0, 48, 8), tmp_path_factory.mktemp("scenes")
    for noun, sample in zip(world.nouns[:20], world.samples("test"), strict=False):
        assert noun.name in sample.captions[0]
        (folder / noun.name).mkdir()
        (folder / noun.name / "0.png").write_bytes(sample.image)
    return folder


def tiny_open_clip(folder, **text):
    vision = {"image_size": 32, "layers": 1, "width": 64, "patch_size": 16}
    sizes = {"embed_dim": 16, "vision_cfg": vision, "text_cfg": {"width": 16, "heads": 2, "layers": 1} | text}
    settings = {"model_cfg": sizes, "preprocess_cfg": {"mean": [0.2] * 3, "std": [0.7] * 3, "resize_mode": "squash"}}
    (folder / "open_clip_config.json").write_text(json.dumps(settings))
    save_file(open_clip.create_model(f"local-dir:{folder}").state_dict(), folder / "open_clip_model.safetensors")
    return folder


def tiny_transformers(folder, kind):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_model(folder / "lm"), pad_token="<|end|>")
    tokenizer.save_pretrained(folder)
    small = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = small | {"vocab_size": len(tokenizer), "max_position_embeddings": 40, "eos_token_id": 1, "bos_token_id": 0}
    config = transformers.AutoConfig.for_model(kind, text_config=text, vision_config=small | {"image_size": 32})
    transformers.AutoModel.from_config(config).save_pretrained(folder)
    square = {"height": 32, "width": 32}
    clip = transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=square)
    (clip if kind == "clip" else transformers.SiglipImageProcessor(size=square)).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("text", [{}, {"no_causal_mask": True, "pool_type": "last"}, {"no_causal_mask": True}])
def test_an_open_clip_model_gives_its_own_similarities(tmp_path, photos, text):
    name = f"local-dir:{tiny_open_clip(tmp_path, **text)}"
    network, _, preprocess = open_clip.create_model_and_transforms(name)
    with torch.no_grad():
        images = network.eval().encode_image(torch.stack([preprocess(Image.open(p)) for p in photos]), normalize=True)
        texts = network.encode_text(open_clip.get_tokenizer(name)(TEXTS), normalize=True)
    model, lengths = grounding.load(tmp_path, device="cpu"), []
    assert model.score(photos, TEXTS) == pytest.approx((images @ texts.T).numpy(), abs=1e-5)
    model._embedder.network.text.token_embedding.register_forward_hook(lambda _, __, out: lengths.append(out.shape[1]))
    model.encode_text("a jar")
    assert lengths == [77 if text else 5]


@pytest.mark.parametrize("kind", ["clip", "siglip"])
def test_a_transformers_model_gives_its_own_similarities(tmp_path, photos, kind):
    folder, texts = tiny_transformers(tmp_path, kind), TEXTS[1:]
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(texts, padding="max_length", max_length=40)["input_ids"]
    pixels = transformers.AutoImageProcessor.from_pretrained(folder)([Image.open(path) for path in photos])
    with torch.no_grad():
        own = transformers.AutoModel.from_pretrained(folder)(torch.tensor(tokens), torch.stack(pixels["pixel_values"]))
    expected = (own.image_embeds @ own.text_embeds.T).numpy()
    assert grounding.load(folder, device="cpu").score(photos, TEXTS)[:, 1:] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("library", ["open_clip", "transformers"])
def test_missing_or_pickled_weights_are_an_error(tmp_path, library):
    tiny_open_clip(tmp_path) if library == "open_clip" else tiny_transformers(tmp_path, "clip")
    (path,) = tmp_path.glob("*.safetensors")
    weights = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file({name: tensor for name, tensor in weights.items() if "text_projection" not in name}, path)
    with pytest.raises(GroundingError, match=r"text_projection|Missing|Error\(s\) in loading"):
        grounding.load(tmp_path)
    torch.save(weights, path.with_name(path.name.replace("model.safetensors", "pytorch_model.bin")))
    path.unlink()
    with pytest.raises(GroundingError, match="safetensors"):
        grounding.load(tmp_path)


def test_models_that_cannot_do_it_are_named(study, tmp_path, photos):
    with pytest.raises(GroundingError, match="is a gpt2 model"):
        grounding.load(tiny_model(tmp_path / "lm"))
    with pytest.raises(GroundingError, match="without images"):
        grounding.load(study / "runs/text/0").encode_image(photos)
    with pytest.raises(GroundingError, match="cannot write captions"):
        grounding.load(tiny_open_clip(tmp_path)).caption(photos)


def test_paths_and_pil_images_agree_and_the_callers_image_is_untouched(study, photos, tmp_path):
    model, exif = grounding.load(study / "runs/grounded/0"), Image.Exif()
    exif[0x0112] = 6
    turned = Image.open(io.BytesIO(encoded(Image.open(photos[0]).rotate(90, expand=True), "PNG", exif=exif)))
    assert model.encode_image([turned, turned]) == pytest.approx(model.encode_image([photos[0]] * 2), abs=1e-5)
    assert turned.size == (40, 60) and model.encode_image(str(photos[0])).shape == model.encode_text("a").shape == (
        1,
        32,
    )
    with pytest.raises(GroundingError, match=r"none\.jpg: No such file"):
        model.encode_image([photos[0], tmp_path / "none.jpg"])


def test_greedy_and_beam_captions_equal_a_search_with_no_cache(study, scenes):
    model, tokenizer, _ = load_model(study / "runs/grounded/0")
    paths = sorted(scenes.glob("*/*.png"))[:18]

    @torch.no_grad()
    def next_logprobs(tokens, path):
        seen = model.encode_image(torch.from_numpy(square_pixels(path.read_bytes(), 32))[None])
        states = model.encode_text(TextBatch.to_read([tokens], Packing(32, 0), torch.as_tensor))[-1:]
        return model.output_layer.logits(model.caption_states(states, seen, image_index([1], torch.as_tensor)))[
            0
        ].log_softmax(0)

    def search(path, width, length):
        beams = [(0.0, [tokenizer.bos_token_id])]
        for _ in range(length):
            longer = [(b, next_logprobs(b[1], path).topk(width)) for b in beams]
            beams = [(b[0] + p, [*b[1], int(t)]) for b, top in longer for p, t in zip(*top, strict=True)]
            beams = sorted(beams, reverse=True)[:width]
        assert tokenizer.eos_token_id not in beams[0][1]
        return tokenizer.decode(beams[0][1][1:]).strip()

    loaded = grounding.load(study / "runs/grounded/0", device="cpu")
    for width in (1, 3):
        assert loaded.caption(paths, beams=width, max_tokens=3) == [search(path, width, 3) for path in paths]
    assert len(set(loaded.caption(paths))) > 3


def test_sampling_follows_its_seed_and_leaves_the_callers_generator(study, scenes, cli):
    model, paths = grounding.load(study / "runs/grounded/0"), sorted(scenes.glob("*/*.png"))
    state = torch.get_rng_state()
    first, again, other = (model.caption(paths, temperature=1, seed=seed) for seed in (0, 0, 1))
    assert first == again != other and torch.get_rng_state().equal(state)
    assert model.caption(paths, temperature=1, top_p=1e-6) == model.caption(paths)
    _, result, _ = cli("caption", study / "runs/grounded/0", scenes, "--temperature", 1, "--json")
    assert [(row["path"], row["caption"]) for row in result["captions"]] == list(
        zip(map(str, paths), first, strict=True)
    )
    assert cli("caption", study / "runs/grounded/0", scenes, "--top-p", 0.5)[0] == 2


def test_classes_equal_open_clips_prompt_ensemble(tmp_path, photos):
    name, classes, templates = f"local-dir:{tiny_open_clip(tmp_path)}", ["cat", "sea lion", "jar"], ["a {}", "the {}!"]
    network = open_clip.create_model(name).eval()
    weights = open_clip.build_zero_shot_classifier(network, open_clip.get_tokenizer(name), classes, templates)
    logits = network.logit_scale.exp() * torch.from_numpy(grounding.load(tmp_path).encode_image(photos)) @ weights
    rows = grounding.classify(tmp_path, photos, classes, templates=templates, device="cpu")["images"]
    found = np.array([[row["probabilities"][name] for name in classes] for row in rows])
    assert found == pytest.approx(logits.softmax(1).detach().numpy(), abs=1e-4)


def test_accuracy_from_folders_and_from_a_table(study, scenes, tmp_path, cli):
    run, names = study / "runs/grounded/0", sorted(path.name for path in scenes.iterdir())
    _, by_folder, _ = cli("classify", run, "--labels", scenes, "--template", "my {} was drawn", "--json")
    right = [row["class"] == Path(row["path"]).parent.name for row in by_folder["images"]]
    assert by_folder["accuracy"] == np.mean(right) > 3 * by_folder["constant"] == pytest.approx(3 / 20)
    rows = [f"{name}/0.png;{name.upper()}" for name in names]
    (tmp_path / "labels.csv").write_text("\n".join(["My labels", "File Name;Label", *rows, f"lost.png;{names[0]}"]))
    (tmp_path / "classes.txt").write_text("\ufeff" + "".join(f'"{name}",\r\n\r\n' for name in names))
    options = {"labels": tmp_path / "labels.csv", "templates": ["my {} was drawn"]}
    by_table = grounding.classify(run, scenes, tmp_path / "classes.txt", **options)
    assert by_table["images"] == by_folder["images"] and "line 23" in by_table["skipped"][0]["path"]
    with pytest.raises(UsageError, match="not among the classes"):
        grounding.classify(run, scenes, names[1:], **options)
    status, printed, _ = cli("classify", run, scenes, "--class", *names[:3])
    assert status == 0 and len(printed.splitlines()) == 20


def test_retrieval_takes_any_model_and_pools_an_images_samples(tmp_path, photos, cli):
    members = [m for n in range(6) for m in ((f"{n}.png", photos[n % 3].read_bytes()), (f"{n}.txt", f"text {n}"))]
    status, result, _ = cli("retrieval", tiny_open_clip(tmp_path), write_tar(tmp_path / "s.tar", members), "--json")
    scores = grounding.load(tmp_path).score(photos, [f"text {n}" for n in range(6)])
    assert (status, result["images"], result["captions"]) == (0, 3, 6)
    assert result["text_to_image"]["r1"] == np.mean(scores.argmax(0) == np.arange(6) % 3)
    assert "median rank" in cli("retrieval", tmp_path, tmp_path / "s.tar")[1]


def test_the_manuals_examples_run(study, scenes, tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(study / "runs/grounded/0", "out/retrieval")
    shutil.copytree(scenes, "photos")
    for name, path in zip(("dog.jpg", "beach.jpg"), scenes.glob("*/*.png"), strict=False):
        Image.open(path).convert("RGB").save(name)
    grounding.pack("photos", "test-shards")
    page, names = (Path(__file__).parents[1] / "docs/seeing.md").read_text(), {}
    for code in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(code, names)
    assert names["scores"].shape == (2, 2) and len(names["found"]["results"]) == 5
    commands = [
        shlex.split(line, comments=True)[1:] for line in re.findall(r"^grounding (?!train).*", page, re.MULTILINE)
    ]
    assert len(commands) > 5 and [cli(*command)[0] for command in commands] == [0] * len(commands)
