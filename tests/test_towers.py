"""Vision towers against their own processors, and what loading a tower may and may not do."""

import json
import os
import subprocess
import sys

import pytest
import torch
import transformers
from PIL import Image

import grounding
from grounding.model.building import set_up_text
from grounding_encoders.hub import weights_digest
from grounding_encoders.text import load_language_model, refuse_run_as_tower
from grounding_encoders.vision import build_vision_tower
from helpers import tiny_model, tiny_vision_tower

VIT = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
VIT |= {"image_size": 32, "patch_size": 8, "initializer_range": 0.2}
MOBILE = {"hidden_sizes": [8, 8, 8], "neck_hidden_sizes": [8] * 7, "image_size": 32, "initializer_range": 0.5}
# The config, the processor and its settings.
TOWERS = {
    "mobilevit": (MOBILE, "MobileViTImageProcessor", {"size": {"shortest_edge": 32}, "crop_size": 32}),
    "beit": (VIT, "BeitImageProcessor", {"size": 32, "crop_size": 16, "do_center_crop": False}),
    "ijepa": (VIT, "ViTImageProcessor", {"size": 32}),
    "vit_mae": (VIT | {"mask_ratio": 0.0}, "ViTImageProcessor", {"size": 32}),
    "dinov2": (VIT, "ViTImageProcessor", {"size": 32, "do_normalize": False, "rescale_factor": 1 / 127.5}),
}


def tower_in(folder, **options):
    return build_vision_tower("transformers", str(folder), True, None, {}, None, **options)


@pytest.mark.parametrize("model_type", TOWERS)
@torch.no_grad()
def test_a_vision_tower_is_fed_as_its_processor_would(tmp_path, model_type):
    sizes, processor_class, settings = TOWERS[model_type]
    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(model_type, **sizes)).eval()
    processor = getattr(transformers, processor_class)(**settings)
    model.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    pixels = torch.randint(256, (1, 32, 32, 3), dtype=torch.uint8)
    output = model(**processor(Image.fromarray(pixels[0].numpy()), return_tensors="pt"))
    patches = output.last_hidden_state[0]
    if model_type == "vit_mae":
        patches = torch.cat([patches[:1], patches[1:][output.ids_restore[0]]])
        pooled = patches[0]
    else:
        pooled = patches.mean(0) if model_type == "ijepa" else output.pooler_output[0]
    expected = torch.cat([pooled[None], patches.flatten(1).T if patches.ndim == 3 else patches])

    tower = tower_in(tmp_path)
    assert tower.image_size == 32
    assert (tower(pixels)[0] - expected).abs().max() < 1e-3 * expected.abs().max()
    if model_type != "beit":  # Its processor's file alone gives a size that this model cannot read.
        first_version = tower_in(tmp_path, feeding_version=1)
        assert (first_version(pixels)[0] - expected).abs().max() > 1e-2 * expected.abs().max()
        assert weights_digest(first_version) != weights_digest(tower)  # which names the feature cache


def test_a_tower_that_was_always_fed_rightly_keeps_its_digest(tmp_path):
    folder = tiny_vision_tower(tmp_path)
    assert weights_digest(tower_in(folder)) == weights_digest(tower_in(folder, feeding_version=1))


@pytest.mark.parametrize(("count", "final_norm_trains"), [(1, True), (2, False)])
def test_freezing_every_layer_freezes_the_final_norm(tmp_path, count, final_norm_trains):
    lm = load_language_model(str(tiny_model(tmp_path)))
    set_up_text(lm, grounding.load_config(overrides={"train.frozen_text_layers": count}), [])
    assert lm.transformer.ln_f.weight.requires_grad == final_norm_trains


def test_a_run_is_refused_as_a_text_tower_and_its_export_is_not(study, tmp_path):
    run = study / "runs/grounded/0"
    for folder in (run, run / "model"):
        with pytest.raises(grounding.UsageError, match="grounding export"):
            refuse_run_as_tower(str(folder))
    grounding.export(run, tmp_path / "model")
    refuse_run_as_tower(str(tmp_path / "model"))


def test_a_config_that_names_a_kernel_is_refused(tmp_path):
    config = tiny_model(tmp_path, "llama") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"attn_implementation": "kernels-community/x"}))
    with pytest.raises(grounding.GroundingError, match="kernel"):
        load_language_model(str(tmp_path))


FRESH_PROCESS = """
import http.server, json, os, sys, threading

asked, config = [], open(sys.argv[1] + "/config.json", "rb").read()

class Hub(http.server.BaseHTTPRequestHandler):
    '''It has one model, whose only weights are pickled.'''

    def do_GET(self):
        asked.append(self.path)
        found = self.path.endswith(("/config.json", ".bin"))
        self.send_response(200 if found else 404)
        headers = {"ETag": '"1"'} if found else {"X-Error-Code": "EntryNotFound"}
        for header in (headers | {"X-Repo-Commit": "0" * 40, "Content-Length": len(config) * found}).items():
            self.send_header(*header)
        self.end_headers()
        if found and self.command == "GET":
            self.wfile.write(config)

    do_HEAD = do_POST = do_GET

hub = http.server.HTTPServer(("127.0.0.1", 0), Hub)
threading.Thread(target=hub.serve_forever, daemon=True).start()
os.environ["HF_ENDPOINT"] = f"http://127.0.0.1:{hub.server_port}"
import transformers, transformers.modeling_utils

conversions = []
transformers.modeling_utils.auto_conversion = lambda *args, **options: conversions.append(args)

def settings():
    return dict(os.environ), transformers.logging.get_verbosity(), transformers.logging.is_progress_bar_enabled()

before = settings()
import grounding

grounding.ask(sys.argv[1], "the apple is", ["red", "green"])
for_local_model = list(asked)
try:
    grounding.ask("someone/pickled", "the apple is", ["red", "green"])
except grounding.GroundingError as error:
    print(json.dumps([for_local_model, conversions, settings() == before, str(error)]))
"""


def test_loading_asks_the_hub_for_no_kernel_or_conversion_and_leaves_the_process_alone(tmp_path):
    model = tiny_model(tmp_path / "lm", "gpt_neo", attention_types=[[["global"], 2]])
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    environment |= {"HF_HOME": str(tmp_path / "hub"), "NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}
    result = subprocess.run([sys.executable, "-c", FRESH_PROCESS, model], env=environment, capture_output=True)
    assert result.returncode == 0, result.stderr.decode()
    requests, conversions, unchanged, error = json.loads(result.stdout)
    assert (requests, conversions, unchanged) == ([], [], True) and "Only safetensors" in error
