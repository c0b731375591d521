"""What a researcher's own script can do, and that doing it changes nothing else in their process."""

import json
import random
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.utils.data import DataLoader

import grounding
from helpers import ONE_TASK, pairs, picture, read_rows, tiny_model, write_tar

EXAMPLE = Path(__file__).parents[1] / "examples/own_objective.py"


def test_the_example_runs(tmp_path, capsys):
    runpy.run_path(str(EXAMPLE))["main"](tmp_path, steps=3)
    assert "world_color" in capsys.readouterr().out
    grounded, text = (read_rows(tmp_path / f"study/runs/{arm}/0/metrics.jsonl")[-1] for arm in ("grounded", "text"))
    assert "color" in grounded and "color" not in text
    before, after = (json.loads((tmp_path / name / "scores.json").read_text()) for name in ("before", "after"))
    assert before["weights"] != after["weights"]


def test_a_run_with_a_users_objective_opens_without_its_code(tmp_path):
    code = Path(shutil.copy(EXAMPLE, tmp_path / "mine.py"))
    overrides = ONE_TASK | {"losses": {f"{code}:PredictColor": 1}}
    trained = grounding.train(None, out=tmp_path / "run", overrides=overrides)
    assert [name for name in load_file(tmp_path / "run/model/sight.safetensors") if "PredictColor" in name]

    code.write_text(code.read_text().replace("/ 255", "/ 128"))
    with pytest.raises(grounding.GroundingError, match=r"objective .* changed"):
        grounding.train(None, out=tmp_path / "run", overrides=overrides)

    code.write_text(f"open({str(tmp_path / 'imported')!r}, 'w')")
    assert grounding.load(tmp_path / "run").encode_text("a").shape == (1, 32)
    scores = grounding.evaluate(tmp_path / "run", "world_color", out=tmp_path / "scores", readouts=["similarity"])
    assert scores["tasks"]["world_color"]["acc"] == trained["tasks"]["world_color"]["acc"]
    grounding.export(tmp_path / "run", tmp_path / "lm")
    assert not (tmp_path / "imported").exists()


@pytest.mark.parametrize(
    ("name", "message"),
    [("no_such.module:Loss", "Cannot import"), ("torch.nn:Linear", "subclass"), ("blinds", "blind")],
)
def test_a_faulty_objective_is_refused_before_any_folder_is_made(tmp_path, name, message):
    with pytest.raises(grounding.UsageError, match=message):
        grounding.train(None, out=tmp_path / "run", overrides=ONE_TASK | {"losses": {name: 1}})
    assert not (tmp_path / "run").exists()


def test_a_dataset_gives_images_with_their_captions(tmp_path):
    shard = write_tar(tmp_path / "a.tar", [*pairs(range(30)), ("bad.jpg", picture()[:40]), ("bad.txt", "never")])
    images = grounding.dataset(shard)
    assert [captions for _, captions in images] == [[f"caption {number}"] for number in range(30)]
    assert images[-1][0].getpixel((0, 0))[0] == 29 * 37 % 256
    pixels, _ = next(iter(DataLoader(grounding.dataset([shard], transform=np.array), 4, num_workers=1)))
    assert pixels.shape == (4, 16, 16, 3)


def test_a_loaded_module_trains_and_the_model_sees_the_change(tmp_path):
    wide = {"model.vision.options.intermediate_size": 256}  # Wide enough for fused kernels, where the CPU has them.
    grounding.train(None, out=tmp_path, overrides=ONE_TASK | wide | {"train.steps": 1})
    model, image = grounding.load(tmp_path, device="cpu", precision="fp32"), grounding.dataset("world")[0][0]
    before, digest = model.encode_image(image), model.digest
    module = model.module
    assert not [layer for layer in module.modules() if "forward" in vars(layer)]
    module.image_features(module.encode_image(model.preprocess(image)[None])).sum().backward()
    assert all(parameter.grad is not None for parameter in module.vision.parameters())
    torch.optim.SGD(module.parameters(), 0.1).step()
    assert model.digest != digest and not np.allclose(model.encode_image(image), before)


def test_a_run_without_images_has_a_module_and_sees_nothing(study):
    model = grounding.load(study / "runs/text/0")
    assert model.module.encode_text(model.tokenize("a")).shape[1] == 64
    with pytest.raises(grounding.GroundingError, match="without images"):
        model.encode_text("a")


def test_the_api_leaves_the_callers_random_state_and_threads(tmp_path):
    def state():
        return (
            torch.get_rng_state().tolist(),
            np.random.get_state()[1].tolist(),
            random.getstate(),
            torch.get_num_threads(),
        )

    before = state()
    grounding.train(None, out=tmp_path, overrides=ONE_TASK | {"train.threads": 3, "train.steps": 1})
    grounding.load(tmp_path).caption(grounding.dataset("world")[0][0], temperature=1)
    assert state() == before


def test_what_is_under_the_home_folder_opens_again_and_is_named_nowhere(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    overrides = ONE_TASK | {"losses": {f"{shutil.copy(EXAMPLE, tmp_path / 'mine.py')}:PredictColor": 1}}
    overrides |= {
        "model.text": {"name": str(tiny_model(tmp_path / "lm"))},
        "train.lr": None,
        "train.embedding_lr": None,
    }
    for _ in range(2):
        grounding.train(None, out=tmp_path / "run", overrides=overrides | {"train.steps": 1})
    (tmp_path / "a.jpg").write_bytes(picture())
    grounding.index(tmp_path / "run", tmp_path / "a.jpg", out=tmp_path / "index")
    assert len(grounding.search(tmp_path / "index", "red")["results"]) == 1
    records = [path for path in tmp_path.glob("*/**/*") if path.suffix in (".json", ".yaml")]
    assert len(records) > 5 and not [path for path in records if str(tmp_path) in path.read_text()]
