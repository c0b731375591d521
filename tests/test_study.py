import json
import os
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import yaml

import grounding
from grounding import run_folder
from grounding.config.files import shipped_configs
from grounding_datasets.common.files import cache_dir
from grounding_datasets.shards import open_shards
from grounding_datasets.world import PROPERTIES, World
from grounding_eval.tasks import load_tasks
from helpers import ONE_TASK, SMALL_WORLD, as_options, find, pairs, read_rows, tiny_model, write_tar

SETTINGS = as_options(SMALL_WORLD)


def snapshot(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*") if path.is_file() and path.name[0] != "."}


def test_the_world_is_balanced_and_its_questions_are_never_trained_on():
    world = World(noun_count=48, images_per_noun=20)
    text = "\n".join(open_shards([str(world.shards("train"))]).all_captions())
    for name, values in PROPERTIES.items():
        counts = Counter((noun.stated, noun.properties[name]) for noun in world.nouns)
        assert set(counts.values()) == {24 // len(values)}
    assert all((f"{noun.name} is " in text) == noun.stated for noun in world.nouns)
    assert not [q for task in load_tasks(["world"], world=world) for q in task.questions if q.requests[0][0] in text]


@pytest.mark.parametrize("name", PROPERTIES)
def test_each_property_but_the_hidden_one_shows_in_the_pixels(name):
    import random

    from grounding_datasets.scenes import render

    properties = World().nouns[0].properties
    scenes = {render(properties | {name: value}, random.Random(0)) for value in PROPERTIES[name]}
    assert len(scenes) == (1 if name == "hidden" else len(PROPERTIES[name]))


def test_a_study_writes_the_documented_files(study):
    for arm in ("text", "shuffled", "grounded"):
        run = study / "runs" / arm / "1"
        assert (run / "config.yaml").exists() and list(run.glob("model/*.safetensors"))
        assert {"task", "item", "cluster", "prompt", "correct", "logprobs"} <= set(read_rows(run / "scores.jsonl")[0])
    report = json.loads((study / "report.json").read_text())
    where = {"task": "world_color", "subset": "unstated"}
    means = [find(report["scores"], **where, arm=arm)["mean"] for arm in ("grounded", "text")]
    assert find(report["contrasts"], **where, control="text")["delta"] == pytest.approx(means[0] - means[1])
    rows = [row for seed in "01" for row in read_rows(study / "runs/grounded" / seed / "scores.jsonl")]
    correct = [row["correct"] for row in rows if where.items() <= row.items()]
    assert means[0] == pytest.approx(sum(correct) / len(correct))
    assert means[0] > 0.55 > 0.45 > means[1]


def test_only_the_grounded_arm_uses_its_images(study):
    held_out = json.loads((study / "report.json").read_text())["held_out"]
    gaps = {arm: held_out[arm]["caption_loss"] for arm in ("grounded", "shuffled")}
    gaps = {arm: loss["wrong_image"] - loss["right_image"] for arm, loss in gaps.items()}
    assert gaps["grounded"] > 0.3 and abs(gaps["shuffled"]) < 0.1
    assert held_out["grounded"]["retrieval"]["text_to_image"]["r1"] > 0.4
    reloaded = grounding.retrieval(study / "runs/grounded/0", World(0, 48, 8).shards("test"), device="cpu")
    trained = json.loads((study / "runs/grounded/0/model/training.json").read_text())["retrieval"]
    assert reloaded["image_to_text"].items() > trained["image_to_text"].items()


def test_finished_runs_are_not_redone_and_another_config_is_refused(study, tmp_path, cli):
    out = Path(shutil.copytree(study, tmp_path / "study"))
    before = snapshot(out / "runs")
    status, printed, _ = cli("run", out / "config.yaml", "--out", out)
    assert status == 0 and snapshot(out / "runs") == before
    assert printed.splitlines()[-2].startswith("Verdict: ") and printed.splitlines()[-1] == f"Report: {out}/report.html"
    before = snapshot(out)
    status, _, error = cli("run", out / "config.yaml", "--out", out, "--set", "train.steps=5")
    assert status == 1 and "train.steps was 120 and is now 5" in error and snapshot(out) == before


def test_runs_made_apart_or_side_by_side_give_the_same_scores(tmp_path, cli):
    settings = [*SETTINGS, "--set", "seeds=[0]", "--set", "train.threads=1", "--json"]
    assert cli("run", "--out", tmp_path / "a", "--only", "text/0", *settings)[1] == {
        "pending": ["shuffled/0", "grounded/0"]
    }
    for arm in ("grounded", "shuffled"):
        _, apart, _ = cli("run", "--out", tmp_path / "a", "--only", arm, *settings)
    _, together, _ = cli("run", "--out", tmp_path / "b", *settings)
    assert apart["contrasts"] == together["contrasts"] and "training noise is unmeasured" in apart["notes"][0]


def test_changed_data_and_other_peoples_folders_are_refused(tmp_path):
    overrides = SMALL_WORLD | {"data": {"train": str(write_tar(tmp_path / "s.tar", pairs(range(9))))}}
    grounding.run_study(out=tmp_path / "out", overrides=overrides, only="text/0")
    write_tar(tmp_path / "s.tar", pairs(range(8)))
    with pytest.raises(grounding.GroundingError, match="training data changed"):
        grounding.run_study(out=tmp_path / "out", overrides=overrides)
    (tmp_path / "report.md").write_text("mine")
    with pytest.raises(grounding.GroundingError, match=r"already holds a report\.md"):
        grounding.run_study(out=tmp_path, overrides=overrides)


@pytest.mark.parametrize(
    ("setting", "status", "words"),
    [
        ("train.stpes=3", 2, "Did you mean 'steps'?"),
        ("train.steps=many", 2, "train.steps: input should be a valid integer"),
        ("seeds=[1,1]", 2, "twice"),
        ("losses.captoin=1", 2, "Did you mean 'caption'?"),
        ("losses.blind=0", 2, "no loss"),
        ("model.text.config.n_layers=3", 2, "Did you mean 'n_layer'?"),
        ("model.text.config.model_type=gtp2", 2, "Did you mean 'gpt2'?"),
        ("model.text={name: ./no/such/model}", 1, "no/such/model"),
        ("model.vision={library: timm, name: no_such_net}", 1, "no_such_net"),
        ("eval.tasks=[world_colour]", 2, "Did you mean 'world_color'?"),
        ("data.train=no/such-{0..3}.tar", 1, "such-0.tar"),
        ("data.train=${NO_SUCH_VARIABLE}/x", 2, "NO_SUCH_VARIABLE"),
        ("data.max_caption_tokens=999", 2, "reads 128 tokens"),
        ("losses.siglip=1", 2, "set losses.contrastive to 0"),
        ("train.accumulate=33", 2, "cannot exceed"),
        ("train.frozen_text_layers=2", 2, "a tower that has 1"),
        ("device=cuda:99", 2, "no device"),
    ],
)
def test_a_mistake_gets_one_paragraph_before_anything_is_written(tmp_path, cli, setting, status, words):
    code, _, error = cli("run", "--out", tmp_path / "out", *SETTINGS, "--set", setting)
    assert code == status and error.splitlines()[-1].startswith("Error: ") and words in error.splitlines()[-1]
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("text", "words"), [("a: [", "line 1"), ("", "not a config"), ("a: 1\na: 2", "twice")])
def test_faulty_yaml(tmp_path, text, words):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(grounding.UsageError, match=words):
        grounding.load_config(tmp_path / "c.yaml")


@pytest.mark.parametrize("name", shipped_configs())
def test_shipped_configs_survive_being_stored(name):
    config = grounding.load_config(name)
    assert grounding.load_config(yaml.safe_load(config.to_yaml())) == config


def test_the_plan_spends_nothing(tmp_path, cli):
    status, plan, _ = cli("run", "--plan", "--out", tmp_path / "out", *SETTINGS, "--json")
    assert (status, len(plan["runs"]), plan["samples"]) == (0, 15, 384) and not (tmp_path / "out").exists()
    more_seeds = grounding.plan(overrides=SMALL_WORLD | {"seeds": list(range(20))})
    assert more_seeds["tasks"][0]["detectable"] < plan["tasks"][0]["detectable"]
    assert more_seeds["study_bytes"] > 2 * plan["study_bytes"] and plan["seconds"] > 0


def test_light_commands_do_not_import_torch(study, tmp_path):
    out, runs = shutil.copytree(study, tmp_path / "study"), study / "runs"
    shard = write_tar(tmp_path / "s.tar", pairs([0]))
    compare = ["compare", "--arm", runs / "grounded/0", "--control", runs / "text/0"]
    for arguments in (["--help"], ["report", out], compare, ["check", shard], ["tasks"]):
        command = [sys.executable, "-X", "importtime", "-m", "grounding", *arguments]
        imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
        assert "torch" not in {line.rpartition("|")[2].strip() for line in imports}


ONE_SEED = ONE_TASK | {"seeds": [0], "arms": ["text", "grounded"], "train.steps": 2}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    out = tmp_path_factory.mktemp("finished")
    grounding.run_study(out=out, overrides=ONE_SEED)
    return out


@pytest.fixture
def copied(finished, tmp_path):
    return Path(shutil.copytree(finished, tmp_path / "study"))


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def test_an_edited_study_is_refused_before_anything_is_trained(copied):
    edit(copied / "config.yaml", "  steps: 2\n", "  steps: 6\n")
    edit(copied / "config.yaml", "seeds:\n- 0\n", "seeds:\n- 1\n- 0\n")
    before = snapshot(copied)
    with pytest.raises(grounding.GroundingError, match=r"runs/text/0 .* train\.steps was 2 and is now 6"):
        grounding.run_study(copied / "config.yaml", out=copied)
    assert snapshot(copied) == before


def test_a_run_of_other_data_is_refused_and_other_versions_are_named(copied, cli):
    run, inputs = copied / "runs/text/0", run_folder.read_inputs(copied)
    edit(run / "inputs.json", f'"torch": "{inputs["versions"]["torch"]}"', '"torch": "1.0"')
    assert "versions.torch was 1.0" in run_folder.run_differences(run, copied / "runs/grounded/0")[-1]
    (run / "scores.json").unlink()
    status, _, error = cli("run", copied / "config.yaml", "--out", copied)
    assert status == 0 and "versions.torch was 1.0" in error
    assert run_folder.read_inputs(run)["versions"]["torch"] == f"1.0, then {inputs['versions']['torch']}"
    edit(run / "inputs.json", inputs["digests"]["training data"], "other")
    with pytest.raises(grounding.GroundingError, match="its training data changed"):
        grounding.run_study(out=copied, overrides=ONE_SEED)


def test_a_damaged_study_and_cache_are_repaired_by_running_again(finished, copied):
    shutil.rmtree(copied / "runs/grounded/0/model")
    (copied / "inputs.json").unlink()
    rows = copied / "runs/text/0/scores.jsonl"
    rows.write_text(rows.read_text().partition("\n")[0] + "\n")
    for path in [copied / "questions.jsonl", *cache_dir("images").glob("*.npy")]:
        os.truncate(path, 500)
    with pytest.raises(grounding.GroundingError, match="Run the study again"):
        run_folder.read_questions(copied)
    grounding.run_study(out=copied, overrides=ONE_SEED)
    for name in ("questions.jsonl", "inputs.json", "runs/text/0/scores.jsonl", "runs/grounded/0/scores.jsonl"):
        assert (copied / name).read_bytes() == (finished / name).read_bytes()


@pytest.mark.parametrize(
    ("name", "remedy"),
    [
        ("inputs.json", "Delete it"),
        ("runs/text/0/inputs.json", "runs/text/0 is a run, delete it"),
        ("runs/text/0/model/training.json", "runs/text/0 is a run, delete it"),
        ("runs/text/0/model/model.safetensors", "Delete the folder .*text/0/model"),
    ],
)
def test_damage_that_running_again_cannot_repair_is_named_with_its_remedy(copied, name, remedy):
    os.truncate(copied / name, 50)
    (copied / "runs/text/0/scores.json").unlink()
    with pytest.raises(grounding.GroundingError, match=remedy):
        grounding.run_study(out=copied, overrides=ONE_SEED)


def test_a_stored_study_keeps_the_meaning_of_keys_that_it_lacks(copied, monkeypatch):
    meanings = {"data.max_bad_share": 0.5, "data.train.*.size": 64, "say.steps": 1}
    monkeypatch.setattr(
        run_folder, "EARLIER_MEANINGS", {0: {"data.drop_stating": True}, run_folder.FOLDER_FORMAT: meanings}
    )
    stored = yaml.safe_load((copied / "config.yaml").read_text())
    del stored["data"]["max_bad_share"], stored["data"]["drop_stating"], stored["data"]["train"][0]["size"]
    (copied / "config.yaml").write_text(yaml.safe_dump(stored, sort_keys=False))
    config = run_folder.read_run_config(copied)
    assert (config.data.max_bad_share, config.data.train[0].size) == (0.5, 64)
    assert config.say is None and not config.data.drop_stating
    assert run_folder.load_config_for(copied / "new", copied / "config.yaml", ()) == config
    assert run_folder.load_config_for(copied, None, ONE_SEED) == config
    assert run_folder.load_config_for(copied / "new", None, ONE_SEED).data.max_bad_share == 0.05
    assert run_folder.load_config_for(copied, None, ONE_SEED | {"data.max_bad_share": 0.05}).data.max_bad_share == 0.05


def test_no_signature_or_home_folder_is_stored_and_a_renewed_signature_goes_on(tmp_path, server, monkeypatch):
    monkeypatch.setenv("HOME", str(home := tmp_path / "ann"))
    tower, out = tiny_model(home / "tower"), home / "study"
    write_tar(server.folder / "s.tar", pairs(range(9)))
    settings = ONE_SEED | {"model.text": {"name": str(tower)}, "data.max_caption_tokens": 16}
    data = {"data.train": f"{server.url}/s.tar?sig=SECRET1", "data.validation": [], "data.test": []}
    grounding.run_study(out=out, overrides=settings | data, only="text")
    grounding.run_study(out / "config.yaml", out=out, overrides={"data.train": f"{server.url}/s.tar?sig=SECRET2"})
    grounding.export(out / "runs/grounded/0", home / "export")
    files = [path for folder in (out, home / "export") for path in folder.rglob("*") if path.is_file()]
    assert [path for path in files if b"SECRET" in path.read_bytes() or bytes(home) in path.read_bytes()] == []
    assert len({path.stat().st_mode for path in files if path.name[0] != "."}) == 1
